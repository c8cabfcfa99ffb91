# Recall of the planted frames with each way of passing gradient through the choice.
columns:
  - {title: Recall, key: test/recall, digits: 3}
  - {title: Label accuracy, key: test/accuracy, digits: 3}
rows:
  sigmoid: {label: sigmoid, overrides: [experiment=keyframes_planted]}
  straight_through:
    label: straight_through
    overrides: [experiment=keyframes_planted, model.choice.method=straight_through]
  gumbel: {label: gumbel, overrides: [experiment=keyframes_planted, model.choice.method=gumbel]}
  perturbed:
    label: perturbed
    overrides: [experiment=keyframes_planted, model.choice.method=perturbed]
  detached: {label: Choice detached, overrides: [experiment=keyframes_planted, model.detach=true]}

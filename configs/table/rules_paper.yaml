# Gu et al. 2016 on the rules task, with their sizes, optimizer and beam.
columns:
  - {title: Mean %, key: test/exact_match, scale: 100, digits: 1}
  - {title: x → ∅, key: test/exact_match_x_to_nothing, scale: 100, digits: 1}
  - {title: x → x, key: test/exact_match_x_to_x, scale: 100, digits: 1}
  - {title: x → xx, key: test/exact_match_x_to_xx, scale: 100, digits: 1}
  - {title: xy → x, key: test/exact_match_xy_to_x, scale: 100, digits: 1}
  - {title: xy → xy, key: test/exact_match_xy_to_xy, scale: 100, digits: 1}
  - {title: Steps, key: steps, digits: 0}
published_title: Paper
rows:
  copynet: {label: CopyNet, overrides: [experiment=copynet_rules_paper], published: 87.0}
  no_copy:
    label: Attention, no copying
    overrides: [experiment=copynet_rules_paper, model.copy=false, trainer.max_steps=30000]
    published: 46.8

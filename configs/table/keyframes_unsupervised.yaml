# How well 5% of the steps cover TVSum's test videos, over the five disjoint folds. Lower is better.
columns:
  - {title: Coverage, key: test/coverage, digits: 3}
  - {title: Below even spacing %, key: test/coverage_gain, scale: 100, digits: 1}
  - {title: Kendall tau, key: test/kendall_tau, digits: 3}
rows:
  coverage:
    label: Coverage loss (default)
    overrides: [experiment=keyframes_unsupervised]
    over: &folds {data.fold: [0, 1, 2, 3, 4]}
  paper:
    label: The paper's loss
    overrides:
      - experiment=keyframes_unsupervised
      - model.losses.reconstruction=1
      - model.losses.diversity=1
      - model.losses.coverage=0
    over: *folds
  both:
    label: The paper's loss plus 20 times coverage
    overrides:
      - experiment=keyframes_unsupervised
      - model.losses.reconstruction=1
      - model.losses.diversity=1
      - model.losses.coverage=20
    over: *folds
  untrained:
    label: Untrained network
    overrides: [experiment=keyframes_unsupervised, trainer.max_steps=0]
    over: *folds
  uniform: {label: Evenly spaced, like: coverage, keys: [baseline/uniform/coverage]}
  random: {label: Random, like: coverage, keys: [baseline/random/coverage]}
  greedy: {label: Greedy, like: coverage, keys: [baseline/greedy/coverage]}

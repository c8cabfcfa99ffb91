# Agreement with people on TVSum's five disjoint folds, on ResNet-18 features of 96x96 frames.
columns:
  - {title: Kendall tau, key: test/kendall_tau, digits: 3}
  - {title: Spearman rho, key: test/spearman_rho, digits: 3}
  - {title: F-score %, key: test/f_score, scale: 100, digits: 1}
published_title: Published tau
rows:
  selector:
    label: Selector
    overrides: [experiment=keyframes_tvsum]
    over: {data.fold: [0, 1, 2, 3, 4]}
  ridge_cues:
    label: Ridge on the selector's inputs
    like: selector
    keys: [baseline/ridge_cues/kendall_tau, baseline/ridge_cues/spearman_rho, baseline/ridge_cues/f_score]
  ridge:
    label: Ridge on the features
    like: selector
    keys: [baseline/ridge/kendall_tau, baseline/ridge/spearman_rho, baseline/ridge/f_score]
  position:
    label: Ridge on position alone
    like: selector
    keys: [baseline/position/kendall_tau, baseline/position/spearman_rho, baseline/position/f_score]
  uniform:
    label: Evenly spaced
    like: selector
    keys: [baseline/uniform/kendall_tau, baseline/uniform/spearman_rho, baseline/uniform/f_score]
  random:
    label: Random scores
    like: selector
    keys: [baseline/random/kendall_tau, baseline/random/spearman_rho, baseline/random/f_score]
    published: 0.0
  human:
    label: One person against another
    like: selector
    keys: [baseline/human/kendall_tau, baseline/human/spearman_rho, baseline/human/f_score]
    published: 0.177

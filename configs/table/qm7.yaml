# Atomisation energies of QM7, five folds.
columns:
  - {title: "MAE, kcal/mol", key: test/mae, digits: 2}
  - {title: RMSE, key: test/rmse, digits: 2}
rows:
  ridge: {label: Ridge on pair distances, like: pairs, keys: [baseline/linear/mae, baseline/linear/rmse]}
  pairs: {label: Pairs alone, overrides: [experiment=symmetric_qm7_pairs], over: {data.fold: [0, 1, 2, 3, 4]}}
  surroundings: {label: Pairs with surroundings, overrides: [experiment=symmetric_qm7], over: {data.fold: [0, 1, 2, 3, 4]}}

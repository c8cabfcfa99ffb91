# A hidden pair function, learned through one fixed d or through several.
columns:
  - {title: Form R², key: test/r2, digits: 4}
  - {title: Form MAE, key: test/mae, digits: 3}
  - {title: Entries R², key: test/entry_r2, digits: 4}
  - {title: Entries MAE, key: test/entry_mae, digits: 4}
rows:
  fixed: {label: One fixed d, overrides: [experiment=symmetric]}
  several: {label: Nine d, overrides: [experiment=symmetric_entries]}
  one_size: {label: "One fixed d, all of size 8", overrides: [experiment=symmetric, "data.sizes=[8,8]"]}
  linear: {label: Linear model, like: fixed, keys: [baseline/linear/r2, baseline/linear/mae]}

# t5-small on Geo880, in a run short enough for one CPU thread.
columns:
  - {title: Exact match %, key: test/exact_match, scale: 100, digits: 1}
rows:
  copy:
    label: With the head
    overrides: [experiment=copynet_pretrained_geo880, data.batch_size=8, trainer.max_steps=330, trainer.val_check_interval=110]
  plain:
    label: Plain
    overrides: [experiment=copynet_pretrained_geo880, data.batch_size=8, trainer.max_steps=330, trainer.val_check_interval=110, model.copy=false]

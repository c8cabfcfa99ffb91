overrides:
  - model=stn
  - model.transform=tps
  - model.heads=2
  - model.localiser=shrink7 dense8
  - model.classifier=dense8
  - model.view=8
  - model.steps=2
  - data.distortion=tc
  - data.digits=2
  - data.train_size=23
  - data.val_size=3
  - data.test_size=9
  - data.batch_size=4
  - data.eval_batch_size=4
inputs: !random [2, 2, 60, 60]

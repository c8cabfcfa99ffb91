overrides:
  - model=stn
  - model.localiser=shrink7 dense8
  - model.classifier=fold2 conv4x3 pool2 dense8
  - model.view=12
  - model.steps=2
  - model.dropout=0.1
  - data.wobble=1
  - data.train_size=23
  - data.val_size=7
  - data.test_size=9
  - data.batch_size=4
  - data.eval_batch_size=4
inputs: !random [2, 1, 30, 42]

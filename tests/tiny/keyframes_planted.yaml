overrides:
  - model=keyframes
  - model.k=3
  - model.choice.method=perturbed
  - data.length=21
  - data.planted=3
  - data.train_size=15
  - data.val_size=7
  - data.test_size=9
  - data.batch_size=4
  - data.eval_batch_size=4
inputs: !random [2, 21, 32]

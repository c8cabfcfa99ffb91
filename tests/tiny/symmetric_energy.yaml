overrides: [experiment=symmetric_molecules, "data.train={here}/symmetric_energy.xyz", data.folds=5, data.val_share=0.25, model.node_width=4, model.pair_width=4, model.basis=6, model.components=5, data.batch_size=4, data.eval_batch_size=4]
inputs:
  - {symbols: OH2, positions: [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]]}
  - {symbols: [C], positions: [[0, 0, 0]]}

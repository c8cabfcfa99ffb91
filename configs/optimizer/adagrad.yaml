name: adagrad
lr: 0.15
initial_accumulator_value: 0.1
weight_decay: 0.0

# Your own torch Datasets: data.train._target_=MODULE.CLASS.
kind: datasets
train: ???

# The ST-CNN of Jaderberg et al. 2015.
defaults:
  - stn

localiser: halve14 conv20x5 pool2 conv20x5 dense20
classifier: halve28 conv64x9 pool2 conv64x7 pool2
view: null
zoom: 1.0
steps: 1
batch_norm: false
label_smoothing: 0.0
localiser_rate: 1.0

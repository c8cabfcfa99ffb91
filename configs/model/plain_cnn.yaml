# The CNN of Jaderberg et al. 2015, with no transformer.
defaults:
  - stn_cnn

transform: none
classifier: conv64x9 pool2 conv64x7 pool2

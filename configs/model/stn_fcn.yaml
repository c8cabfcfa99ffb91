# The ST-FCN of Jaderberg et al. 2015.
defaults:
  - stn_cnn

localiser: dense32 dense32 dense32
classifier: halve28 dense256 dense256

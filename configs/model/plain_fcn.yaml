# The fully connected network of Jaderberg et al. 2015, with no transformer.
defaults:
  - stn_fcn

transform: none
classifier: dense256 dense256

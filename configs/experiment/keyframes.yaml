# @package _global_
# The offline default of the keyframe selector: keyframes_planted.
defaults:
  - keyframes_planted

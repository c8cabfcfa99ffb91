# The selector in front of a classifier that sees the chosen frames alone.
kind: keyframes_planted
network:                   # as in keyframes.yaml
  widths: [16]
  depths: [1]
  pointwise: 16
  skips: [0]
  decoder: 16
  upsample: learned
  norm: layer
  dropout: 0.0
  pointwise_dropout: 0.0
k: 8                       # frames to choose
choice:                    # how the gradient crosses the hard choice
  method: sigmoid          # sigmoid, straight_through, gumbel or perturbed
  temperature: 1.0         # in standard deviations of a sequence's scores
  final_temperature: 0.5   # reached at the last step
detach: false              # true cuts the gradient at the choice, as plain indexing does

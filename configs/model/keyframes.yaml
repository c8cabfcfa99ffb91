# The fully convolutional keyframe selector. As it stands here it learns without labels.
kind: keyframes
inputs:                    # what the network reads at each step
  raw: false               # the features themselves, as in the paper
  content: 0               # channels of a learned projection of the features
  content_dropout: 0.75    # share of the features that it leaves out, for a whole video at a time
  similarity: true         # how the step compares with those around it
  position: false          # where the step is in the video
network:
  widths: [32]             # channels of each pooled block
  depths: [3]              # kernel-3 layers in each block
  pointwise: 32            # channels of the two pointwise layers
  skips: [0]               # pools whose output rejoins the decoder; 0 is the first block, unpooled
  decoder: 32              # channels of the decoder
  upsample: linear         # linear interpolation, or learned transposed convolutions
  norm: layer              # layer or batch
  dropout: 0.0
  pointwise_dropout: 0.0
resample: null             # stretch every video to this many steps; null keeps its own length
suppress: 1.0              # weight of a discount on steps that look like one with a higher score
losses:                    # weights; the first two need human labels
  cross_entropy: 0.0       # class-weighted, against 0/1 keyframe labels
  regression: 0.0          # squared error against graded importance
  reconstruction: 0.0      # of the chosen frames' features
  diversity: 0.0           # mean cosine between the chosen frames' reconstructions
  coverage: 1.0            # mean cosine distance from each step to its nearest keyframe
share: 0.05                # share of the steps that are chosen as keyframes
choice:                    # how the gradient crosses the hard choice
  method: sigmoid          # sigmoid, straight_through, gumbel or perturbed
  temperature: 0.3         # in standard deviations of a video's scores
  final_temperature: 0.3   # reached at the last step
f_score: mean              # over people: mean as on TVSum, or max as on SumMe
max_length: 43200          # steps that predict accepts: six hours at 2 a second

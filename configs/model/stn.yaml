# A localiser that predicts a transform, and a convolutional classifier that sees the result.
kind: stn
transform: affine     # none, translation, attention, similarity, affine, projective or tps

# Layers in order: convNxK (N filters of side K), sameNxK (padded), denseN, poolK (maximum),
# shrinkN (average down to N pixels on the longer side), halveN (average 2x2 blocks, if it is
# longer than N), foldK (KxK blocks into channels).
localiser: shrink14 dense256 dense64
classifier: fold2 same32x3 conv64x3 conv64x3 pool2 dense256

view: 20              # longer side of what the classifier sees; null: the image's own size
zoom: 1.25            # magnification of the view before training; 1 is the whole image
steps: 2              # localisers in a row, each refining the view of the one before
heads: 1              # transformers in parallel, whose views are stacked as channels
per_channel: false    # true: each channel is looked at and transformed by itself
batch_norm: true
dropout: 0.0          # before the last layer
label_smoothing: 0.1
localiser_rate: 0.1   # the localiser's learning rate, as a share of the classifier's

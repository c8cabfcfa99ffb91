# A localiser that predicts a transform, and a convolutional classifier that sees the result.
kind: stn

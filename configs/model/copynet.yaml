# Text to text with copying: CopyNet, the pointer-generator, or a Transformer that points.
kind: copynet

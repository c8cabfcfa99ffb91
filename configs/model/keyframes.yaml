# The fully convolutional keyframe selector. As it stands here it learns without labels.
kind: keyframes

# The selector in front of a classifier that sees the chosen frames alone.
kind: keyframes_planted

# MNIST, distorted as in Jaderberg et al. 2015. Downloaded on first use.
kind: mnist
batch_size: 128

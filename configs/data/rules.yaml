# The generated rules task of Gu et al. 2016.
kind: rules
batch_size: 64

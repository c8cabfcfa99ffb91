# Generated sequences in which a few frames decide the label.
kind: planted
length: 320       # frames a sequence
planted: 8        # frames that show the label; the others show a random class
classes: 8
scenes: 16        # the planted frames share one scene, which no other frame has
feature_size: 32
noise: 0.15       # deviation of each feature, beside class and scene directions of length 1
train_size: 32000 # sequences an epoch, each drawn afresh
val_size: 256
test_size: 2000
batch_size: 32

# Your own images: a folder for each class.
kind: image_folder
batch_size: 64
train: ???

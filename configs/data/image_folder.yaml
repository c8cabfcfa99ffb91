# Your own images: a folder for each class.
kind: image_folder
batch_size: 64
train: ???
val_share: 0.1          # of each class, held out of train unless data.val is given
test_share: 0.1
size: 64                # the canvas: its longer side, with a usual image's shape, or [height,width]
channels: null          # 1 or 3; null: 3 if the images have colour
jitter:                 # the most that a training image is changed at random
  degrees: 10
  scale: 0.1
  shift: 0.05           # as a share of each side
  mirror: false

val: null               # a folder with a folder of images for each class, in place of that split
test: null
skip_unreadable: false  # true: leave out a damaged image file, with a note
max_megapixels: 250     # the largest image file to open
max_gigabytes: 8        # the most memory for the image files of one split

# Generated digits with the distortions of mnist. Needs no download.
kind: drawn_digits
batch_size: 128
distortion: rts         # r, rts, p, e, tc or none
digits: 1               # digits in an example, one a channel; the label is their sum
wobble: 0.0             # pixels of smooth random bending added to training digits
train_size: 20000
val_size: 1000
test_size: 2000

val: null               # a folder with a folder of images for each class, in place of that split
test: null
skip_unreadable: false  # true: leave out a damaged image file, with a note
max_megapixels: 250     # the largest image file to open
max_gigabytes: 8        # the most memory for the image files of one split

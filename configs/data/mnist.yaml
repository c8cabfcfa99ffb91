# MNIST, distorted as in Jaderberg et al. 2015. Downloaded on first use.
kind: mnist
batch_size: 128
distortion: rts         # r, rts, p, e, tc or none
digits: 1               # digits in an example, one a channel; the label is their sum
wobble: 0.0             # pixels of smooth random bending added to training digits
val_size: 3000          # of the 60,000 training digits

val: null               # a folder with a folder of images for each class, in place of that split
test: null
skip_unreadable: false  # true: leave out a damaged image file, with a note
max_megapixels: 250     # the largest image file to open
max_gigabytes: 8        # the most memory for the image files of one split

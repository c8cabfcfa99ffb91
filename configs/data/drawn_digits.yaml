# Generated digits with the distortions of mnist. Needs no download.
kind: drawn_digits
batch_size: 128

# TVSum, an HDF5 file of features, or a folder of videos.
kind: videos
batch_size: 2
eval_batch_size: 4

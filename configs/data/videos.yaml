# TVSum, an HDF5 file of features, or a folder of videos.
kind: videos
train: null         # a folder of videos or an HDF5 file; null: TVSum, from tvsum/ in data_dir
val: null           # the same, or one video; null: val_share of the training videos
test: null          # the same, or one video; null: the fold's test videos
folds: disjoint     # TVSum's disjoint or canonical folds (other data: five seeded ones), or a JSON file
fold: 0
val_share: 0.1
scores: null        # human scores; null: for TVSum, tvsum/ydata-tvsum50.mat in data_dir, if it is there
backbone: resnet18  # resnet18 or googlenet. This and the next two apply to video files
image_size: 96      # pixels a side
rate: 2.0           # steps a second
window: 1500        # a longer video trains on a random part of this many steps
max_length: 43200   # steps: six hours at 2 a second
batch_size: 2
eval_batch_size: 4

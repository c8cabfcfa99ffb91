"""Videos as sequences of frame features: from video files, HDF5 files, TVSum or a generator."""

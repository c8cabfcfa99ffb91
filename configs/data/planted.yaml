# Generated sequences in which a few frames decide the label.
kind: planted

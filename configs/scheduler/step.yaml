# The rate is multiplied by factor at fixed intervals.
name: step
every: 50000
factor: 0.1

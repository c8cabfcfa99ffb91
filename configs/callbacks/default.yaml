# None besides those that every run has. Add one with +callbacks.NAME._target_=MODULE.CLASS.

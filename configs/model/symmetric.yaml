# One network for every pair's entry, trained through d'Wd.
kind: symmetric

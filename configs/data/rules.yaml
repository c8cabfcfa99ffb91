# The generated rules task of Gu et al. 2016.
kind: rules
rules: 200
instances: 200           # of each rule: half train, half test
symbols: 1000
max_rule: 20             # each side of a rule has 5 to this many symbols, besides x and y
max_fill: 15             # x and y each stand for 1 to this many symbols
batch_size: 64
tokens: word             # word or character
max_vocabulary: 20000    # rarer tokens can only be copied
min_count: 1             # and so can tokens seen fewer times than this
hide: 0.0                # share of a training source's tokens that are treated as unknown
truncate_source: null    # keep only the first so many tokens, in prediction too
truncate_target: null
max_source_length: 4096  # a longer one is refused
max_target_length: 1024

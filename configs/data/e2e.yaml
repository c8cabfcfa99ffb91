# E2E: a restaurant's facts to a description of it.
kind: e2e
val: null                # your own tables with the columns mr and ref
test: null
batch_size: 64
tokens: word             # word or character
max_vocabulary: 20000    # rarer tokens can only be copied
min_count: 10             # and so can tokens seen fewer times than this
hide: 0.1                # share of a training source's tokens that are treated as unknown
truncate_source: null    # keep only the first so many tokens, in prediction too
truncate_target: null
max_source_length: 4096  # a longer one is refused
max_target_length: 1024

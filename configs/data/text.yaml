# Your own pairs of texts.
kind: text
train: ???               # a table, [SOURCES,TARGETS] as parallel files, or a Hugging Face id
val: null                # null: the data set's own split, or else one held out of data.train
test: null
source: source           # the columns to read
target: target
tags: null               # a column of labels, such as formal;short, that steer the output
subset: null             # the configuration of a Hugging Face data set
delimiter: null          # null: detect it
batch_size: 32
tokens: word             # word or character
max_vocabulary: 20000    # rarer tokens can only be copied
min_count: 1             # and so can tokens seen fewer times than this
hide: 0.2                # share of a training source's tokens that are treated as unknown
truncate_source: null    # keep only the first so many tokens, in prediction too
truncate_target: null
max_source_length: 4096  # a longer one is refused
max_target_length: 1024

# CoNLL-SIGMORPHON 2018: a lemma and its tags to the inflected form.
kind: inflection
language: english
size: medium             # low, medium or high: 100, 1,000 or 10,000 training examples
hallucinate: 0.5         # share of a stem's inner letters that are redrawn in training
train: null              # your own files of lemma, form and tags, in the shared task's place
val: null
test: null
batch_size: 32
tokens: character        # word or character
max_vocabulary: 20000    # rarer tokens can only be copied
min_count: 1             # and so can tokens seen fewer times than this
hide: 0.02               # share of a training source's tokens that are treated as unknown
truncate_source: null    # keep only the first so many tokens, in prediction too
truncate_target: null
max_source_length: 4096  # a longer one is refused
max_target_length: 1024

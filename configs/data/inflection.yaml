# CoNLL-SIGMORPHON 2018: a lemma and its tags to the inflected form.
kind: inflection

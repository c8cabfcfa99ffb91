# Text to text with copying: CopyNet, the pointer-generator, or a Transformer that points.
kind: copynet
encoder: lstm            # gru, lstm or transformer
decoder: copynet         # copynet (one shared softmax), pointer or transformer (both gated)
copy: true               # false: the attention baseline
cursor: true             # the copynet decoder keeps its place in the source; not in the paper
embedding_size: 64
encoder_size: 128        # both directions together
hidden_size: 128
attention_size: 64       # of the pointer decoder
encoder_layers: 1
decoder_layers: 2        # of the transformer decoder
heads: 4                 # of either Transformer
dropout: 0.1
coverage_from: null      # the step at which coverage is switched on; null: never
coverage_weight: 1.0
search:
  beam_size: 4           # 1 is greedy, as are the validations during training
  n_best: 1
  length_penalty: 0.0    # score = log-probability / length ** length_penalty
  min_length: 0
  max_length: null       # null: the source's length plus that of the longest training target
  no_repeat_ngram: 0     # no run of this many tokens may occur twice; 0: any may
  suppress_unk: true     # give the best real word where the unknown word scores highest
metrics: [bleu, rouge]   # besides exact match, the loss and accuracy on unknown words
lowercase_bleu: false
max_source_length: 4096  # prediction refuses a longer source

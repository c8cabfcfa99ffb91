overrides:
  - model=copynet
  - model.embedding_size=8
  - model.encoder_size=8
  - model.hidden_size=8
  - model.dropout=0.1
  - model.search.beam_size=2
  - model.search.max_length=6
  - data.batch_size=4
  - data.eval_batch_size=4
  - model.metrics=[bleu]
  - data.rules=5
  - data.instances=6
  - data.symbols=12
  - data.max_rule=5
  - data.max_fill=2
  - data.word_dropout=0.2
inputs: ["3 1 4 1 5 Ada 9", "", "2 7"]

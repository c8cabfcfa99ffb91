overrides:
  - experiment=copynet_text
  - model.embedding_size=8
  - model.encoder_size=8
  - model.hidden_size=8
  - model.dropout=0.1
  - model.search.beam_size=2
  - model.search.max_length=6
  - data.batch_size=4
  - data.eval_batch_size=4
  - model.encoder=transformer
  - model.decoder=transformer
  - model.heads=2
  - data.tokens=character
  - data.train={here}/copynet.tsv
  - model.metrics=[bleu]
  - model.coverage_from=0
inputs: ["greet Zoë in Graz", "thank Ada"]

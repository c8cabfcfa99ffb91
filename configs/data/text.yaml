# Your own pairs of texts.
kind: text
train: ???  # a table, [SOURCES,TARGETS] as parallel files, or a Hugging Face id

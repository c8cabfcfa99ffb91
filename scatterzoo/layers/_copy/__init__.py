"""The output layer of a decoder that may generate a word or copy it from its source."""

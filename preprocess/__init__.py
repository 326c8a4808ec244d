"""The Beam stage: from corpus files to a tokenizer, a token store and examples."""

"""What the stages share: config, recipes, storage, the tokenizer, the shard format and the samplers."""

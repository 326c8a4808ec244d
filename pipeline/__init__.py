"""What the stages share: config, recipes, storage, the tokenizer, the shard format and the samplers."""

from pipeline.home import move_unwritable_caches

move_unwritable_caches()  # Here, as every process of ours imports this package before it compiles or fetches anything.

"""What the stages share: config, recipes, storage, the tokenizer, the shard format and the samplers."""

from pipeline.io.home import move_unwritable_caches

__version__ = "0.1.0"

move_unwritable_caches()  # Here, as every process of ours imports this package before it compiles or fetches anything.

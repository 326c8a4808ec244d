"""From stored examples to the micro-batches of a step."""

"""`maskwright compare`: several methods on one corpus at one budget, judged by downstream tasks."""

"""The family's recipes, and what small runs of them need. `tests/families.py` reads this."""

RECIPES = {"contrastive": {}}

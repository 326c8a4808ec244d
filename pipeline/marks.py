"""Bit flags, one byte for each token."""

# Stored. A token carries the marks of the text that it covers.
WORD = 1
SENTENCE = 2
PARAGRAPH = 4
UPPERCASE = 8

# Set while an example is laid out.
SPECIAL = 16
SEQUENCE = 32  # Positions restart here, and attention does not cross.

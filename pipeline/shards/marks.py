"""Bit flags for each token."""

# Stored, in one byte. A token carries the marks of the text that it covers.
WORD = 1
SENTENCE = 2
PARAGRAPH = 4
UPPERCASE = 8
IN_PHRASE = 16  # It continues the phrase of the token before it.
IN_ENTITY = 32  # It continues the entity of the token before it.
TURN = 64  # It starts a turn of a dialogue, and so a paragraph.
RESPONSE = 128  # With TURN: the speaker is not the one who opened the dialogue.
# A search pair is two turns. Its query has RESPONSE, as no dialogue's opening does, and so has a clicked result.
# A record of `text_fields` opens in the same way. Each text is a turn, and RESPONSE changes from field to field.
QUERY = TURN | RESPONSE

# Set while an example is laid out, where marks have 16 bits.
SPECIAL = 256
SEQUENCE = 512  # Positions restart here, and attention does not cross.
SEPARATOR = 1024  # With SPECIAL: the token between documents.
MASKED = 2048  # The input here is the mask token.

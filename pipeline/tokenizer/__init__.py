"""Tokenizers behind one interface, whichever library runs them."""

"""Learning a vocabulary from passages of text. No piece joins a Han character to another character."""

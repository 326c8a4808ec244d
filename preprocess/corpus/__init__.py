"""From a corpus's files to its documents."""

"""From users' files to documents."""

"""One typed tree of settings: its schema, how it is loaded, and how it is shown."""

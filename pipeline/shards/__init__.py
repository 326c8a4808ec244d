"""The stored data: token store, examples, and the manifest that lists them."""

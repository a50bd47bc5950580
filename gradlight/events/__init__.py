"""Event files: their tags, encoding, writing and reading. Nothing here imports torch."""

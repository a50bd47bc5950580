"""Event files: their tags, writing and reading. Nothing here imports torch."""

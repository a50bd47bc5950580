"""The built-in models and data, written with public names only."""

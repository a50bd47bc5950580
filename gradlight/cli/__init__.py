"""The `gradlight` command."""

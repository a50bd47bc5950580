"""The adapter for a training loop that the user wrote."""

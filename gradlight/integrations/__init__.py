"""Adapters that tell the engine the facts and moments of one kind of training loop."""

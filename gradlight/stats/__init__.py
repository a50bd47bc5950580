"""Tensors to mergeable summaries."""

"""Differentiable communication between ranks."""

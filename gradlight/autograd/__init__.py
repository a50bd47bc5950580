"""Taps, rewrites and other tools that work on one process's autograd graph."""

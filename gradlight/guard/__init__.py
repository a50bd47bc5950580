"""Surviving a bad step, and keeping what is needed to explain it."""

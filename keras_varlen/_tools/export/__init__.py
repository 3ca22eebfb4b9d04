"""Writes a model for another runtime, and proves there that it gives the same results."""

"""Compares a model on padded batches with its rows alone, and says what to change."""

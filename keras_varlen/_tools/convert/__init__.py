"""Rebuilds a model from the layers of this package, and proves the result."""

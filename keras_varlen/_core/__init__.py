"""Tensors: their values, lengths, masks and sizes."""

"""NumPy on the host: rows, padding and packing."""

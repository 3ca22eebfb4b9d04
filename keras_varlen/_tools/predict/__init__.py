"""`kv.predict`: plans batches, runs them, and gives back unpadded results."""

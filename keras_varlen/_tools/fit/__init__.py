"""`kv.fit` and `kv.evaluate`, and what `model.fit`, `evaluate` and `predict` do with batches."""

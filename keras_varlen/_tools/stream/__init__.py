"""Runs a model chunk by chunk: `program` reads it as `steps`, and `stream` runs those."""

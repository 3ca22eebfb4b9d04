"""Runs a model chunk by chunk. `program` reads the model, and `steps` carries state."""

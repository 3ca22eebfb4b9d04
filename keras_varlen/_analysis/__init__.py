"""The calls inside a model or a layer, and what each does along time."""

"""Whole models: reading, feeding, converting, streaming and exporting them."""

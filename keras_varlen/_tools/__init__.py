"""The functions that take a whole model, with a folder for each."""

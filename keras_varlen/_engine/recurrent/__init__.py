"""Runs a cell over the valid steps: `unroll`, the runners, and an engine for each runtime."""

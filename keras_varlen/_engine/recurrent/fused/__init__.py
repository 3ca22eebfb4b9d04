"""The fused engine, which skips padded steps. `docs/architecture.md` explains it."""

from keras_varlen._engine.recurrent.fused.engine import obstacle, run, run_both

__all__ = ["obstacle", "run", "run_both"]

"""Any cell on the fused schedule. `passes.py` explains how its gradient is taken."""

"""Any cell on the fused engine. `kernels.py` explains how its gradient is taken."""

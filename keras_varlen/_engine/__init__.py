"""Every loop over time. `docs/architecture.md` explains the design."""

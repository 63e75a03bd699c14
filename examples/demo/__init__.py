"""The trainer of the demo model. `docs/demo.md` describes it."""

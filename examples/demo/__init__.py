"""The trainer of the demo model. `docs/demo.md` describes it.

It imports flashjax's internal modules, which are not stable: they may change in any version.
"""

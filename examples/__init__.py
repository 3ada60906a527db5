"""Programs to start from. Run one with `python -m examples.NAME`."""

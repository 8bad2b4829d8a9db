"""From edits and examples to numbers. Start at `sweep.py`."""

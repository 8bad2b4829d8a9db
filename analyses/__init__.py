"""One file a technique: its functions, and a `main`. Nothing is re-exported, which would spoil `python -m`."""

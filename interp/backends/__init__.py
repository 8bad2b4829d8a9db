"""The two ways to run a model under edits: hooks, and the engine. `backend.py` chooses, and both obey `protocol.py`."""

"""The one intervention: at some components and positions, do something to the activation.

`edit.py` is what the user states, and `operations.py` what can be done. A `Pass` (`edited_pass.py`) lays edits out on
one forward pass as `Write`s (`writes.py`), which are all that a backend knows of them.
"""

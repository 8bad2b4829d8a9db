"""The one intervention: at some components and positions, do something to the activation.

`edit.py` is what the user states, `operations.py` what can be done, and `writes.py` an edit laid out on one pass.
"""

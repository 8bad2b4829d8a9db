"""One file a technique, with its functions and a `main`. `headwise` exports them; here that would spoil `python -m`."""

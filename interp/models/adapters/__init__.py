"""One adapter for each kind of model, with whatever must be patched in the library that it comes from."""

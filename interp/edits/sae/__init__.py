"""Sparse autoencoders: what one computes, the edits that its features make, and how it is loaded.

`autoencoder.py` computes. `loading.py` gets a `Stored` SAE from `layouts.py`, which reads files, or `from_sae_lens.py`.
`locating.py` finds the files, `cfg.py` reads a config with `catalogue.py`'s corrections, and `tensors.py` reads the
weights and folds in `scaling.py`'s changes.
"""

from interp.edits.sae.autoencoder import SAE, Features, RemoveFeatures, Splice, tokens_at_once
from interp.edits.sae.cfg import can_centre
from interp.edits.sae.loading import check_fits, load_sae

__all__ = ["SAE", "Features", "RemoveFeatures", "Splice", "can_centre", "check_fits", "load_sae", "tokens_at_once"]

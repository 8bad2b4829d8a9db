"""Sparse autoencoders: what one computes, the edits that its features make, and how it is loaded."""

from interp.edits.sae.autoencoder import SAE, Features, RemoveFeatures, Splice, tokens_at_once
from interp.edits.sae.loading import can_centre, check_fits, load_sae

__all__ = ["SAE", "Features", "RemoveFeatures", "Splice", "can_centre", "check_fits", "load_sae", "tokens_at_once"]

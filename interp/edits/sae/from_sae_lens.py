"""What needs sae-lens itself: a release in its catalogue, and a `sae_lens.SAE` that the user has loaded."""

import copy
import sys
import warnings
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from interp.edits.sae import cfg, scaling, tensors
from interp.edits.sae.autoencoder import Kind
from interp.edits.sae.catalogue import Origin
from interp.edits.sae.layouts import from_files
from interp.edits.sae.locating import downloading
from interp.edits.sae.stored import Fields, Stored, Weights
from interp.errors import InputError, shown

_OUR_LAYOUTS = (None, "sae_lens", "gemma_2", "gemma_3", "llama_scope", "sparsify")
_FREE_OF_PICKLES = ("llama_scope_r1_distill", "befond", "temporal")
"""Both by `conversion_func`. Any other reader of sae-lens may call `torch.load`."""


def from_release(name: str) -> Stored | None:
    """For `release/id`. None if the catalogue has no such release, or sae-lens is not installed."""
    if Path(name).exists() or Path(name).is_absolute() or not find_spec("sae_lens"):
        return None
    import sae_lens
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    release, _, sae_id = name.strip("/").partition("/")
    listed = get_pretrained_saes_directory().get(release)
    if listed is None:
        return None
    if sae_id not in listed.saes_map:
        near = get_close_matches(sae_id, listed.saes_map, n=1, cutoff=0)[0]
        raise InputError(f"the release {release} has no SAE {shown(sae_id)}; name one as in {release}/{near}")
    if listed.conversion_func in _OUR_LAYOUTS:
        origin = Origin(dict(listed.config_overrides or {}), listed.norm_scaling_factor.get(sae_id))
        stored = from_files(f"{listed.repo_id}/{listed.saes_map[sae_id]}", origin)
        return Stored(name, stored.fields, stored.weights)
    if "transcoder" in str(listed.conversion_func):
        raise cfg.transcoder(name)
    if listed.conversion_func not in _FREE_OF_PICKLES:
        raise InputError(
            f"{release} is stored as pickles, which can run code, so Headwise does not open it. If you trust it, pass "
            f"sae_lens.SAE.from_pretrained({release!r}, {sae_id!r})"
        )
    with downloading(name, listed.repo_id), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*model_from_pretrained_kwargs")  # `is_centred` follows them
        loaded = sae_lens.SAE.from_pretrained(release, sae_id)
    stored = from_object(loaded)
    return Stored(name, stored.fields, stored.weights, encoder=stored.encoder)


def is_sae_lens(given: object) -> bool:
    return "sae_lens" in sys.modules and isinstance(given, sys.modules["sae_lens"].SAE)


def from_object(sae: Any) -> Stored:
    """A copy, so that neither changes with the other."""
    name = sae.get_name()
    in_training = hasattr(sae.cfg, "get_inference_sae_cfg_dict")
    fields = cfg.flattened(name, sae.cfg.get_inference_sae_cfg_dict() if in_training else sae.cfg.to_dict(), {})
    if "transcoder" in fields["architecture"]:
        raise cfg.transcoder(name)
    if fields["architecture"] == "temporal":
        raise InputError(f"{name} is a temporal SAE, whose features depend on other tokens; Headwise reads each alone")
    fields["sae_lens_version"] = fields.get("sae_lens_training_version")  # the other is that which loaded it
    may_hide_centring = "neuronpedia_id" not in fields
    if fields["architecture"] not in get_args(Kind) or not type(sae).__module__.startswith("sae_lens."):
        encoder = _bare_copy(sae)
        return Stored(name, fields, lambda: _decoder(name, encoder), may_hide_centring, encoder)
    return Stored(name, fields, lambda: _weights(name, sae, fields, in_training), may_hide_centring)


def _weights(name: str, sae: Any, fields: Fields, in_training: bool) -> Weights:
    state = {key: tensor.to("cpu", torch.float32, copy=True) for key, tensor in sae.state_dict().items()}
    if in_training:
        sae.process_state_dict_for_saving_inference(state)
    weights = tensors.checked(name, {key: each.cpu() for key, each in state.items()}, cfg.kind_of(name, fields))
    return scaling.with_unit_decoder(weights) if fields.get("rescale_acts_by_decoder_norm") else weights


def _bare_copy(sae: Any) -> Any:
    """In float32, and without the reshaping and normalisation that `SAE` does for it."""
    bare = copy.deepcopy(sae).to(device="cpu", dtype=torch.float32).eval().requires_grad_(False)
    bare.reset_hooks(including_permanent=True)
    bare.turn_off_forward_pass_hook_z_reshaping()
    bare.run_time_activation_norm_fn_in = bare.run_time_activation_norm_fn_out = nn.Identity()
    return bare


def _decoder(name: str, sae: Any) -> Weights:
    """A feature can be removed only if it adds its own vector, whatever the others do."""
    active = torch.rand(4, len(sae.W_dec), generator=torch.Generator().manual_seed(0))
    bias = sae.decode(torch.zeros_like(active))[0]
    expected = sae.decode(active)
    for vectors in (sae.W_dec.data, nn.functional.normalize(sae.W_dec.data)):
        if (active @ vectors + bias - expected).norm() <= 1e-4 * expected.norm():
            return {"W_enc": vectors.T, "b_enc": torch.zeros(len(vectors)), "W_dec": vectors, "b_dec": bias}
    raise InputError(f"the SAE {name} does not decode as a sum of its features' vectors, so none can be removed alone")

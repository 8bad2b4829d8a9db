"""What an SAE's `cfg.json` says: its kind, its normalisation, the site that it reads, and its centring."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

from interp.edits.sae.autoencoder import Kind, Normalisation
from interp.edits.sae.catalogue import CENTRED_MODELS
from interp.edits.sae.locating import CONFIG
from interp.errors import UNDER_COMMAND, InputError, option, shown
from interp.models import sites
from interp.models.config import Config
from interp.models.downloads import first_line
from interp.models.hooks import hook_names
from interp.models.sites import Component, Site
from interp.textfiles import read_text

Fields = Mapping[str, Any]

SCALED = (True, "expected_average_only_in")
WHITENED = "covariance_whitening"
"""With `SCALED`, values of `normalize_activations`. SAELens puts "none" once it has folded the change in."""

_CENTRED: tuple[sites.Kind, ...] = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
"""The sites that TransformerLens's `center_writing_weights` changes."""
_READABLE: tuple[sites.Kind, ...] = (*_CENTRED, "z", "neurons")
_RENAMED = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index", "activation_fn_str": "activation_fn"}
"""Fields as releases of SAELens before 6 called them."""
_BLOCK = re.compile(r"(?:blocks|transformer\.h|(?:gpt_neox|model|model\.language_model)\.layers)\.(\d+)(.*)")
_IN_BLOCK: dict[str, sites.Kind] = {"": "resid_post", ".hook_in": "resid_pre", ".hook_out": "resid_post"}
_SUBLAYERS: dict[str, sites.Kind] = {".mlp": "mlp_out", ".mlp.hook_out": "mlp_out", ".attn.hook_out": "attn_out"}


def read_fields(path: Path, overrides: Fields) -> Fields:
    """The config and its metadata as one mapping, without the fields that are null.

    Under `loading` are the options with which the model was loaded for training.
    """
    text = read_text(path)
    try:
        given = json.loads(text)
        flat = {**given, **(given.get("metadata") or {}), **overrides}
        flat = {**(flat.get("activation_fn_kwargs") or {}), **flat}
        loading = {**(flat.get("model_from_pretrained_kwargs") or {})}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not an SAE's config in JSON: {first_line(error)}") from error
    fields = {_RENAMED.get(key, key): value for key, value in flat.items() if value is not None}
    return fields | {"loading": loading}


def kind_of(name: str, fields: Fields) -> Kind:
    kind = fields.get("architecture", "standard")
    activation = fields.get("activation_fn", "relu")
    if kind == "standard" and activation == "topk":
        kind = "topk"
    supported = "Headwise reads standard, topk and jumprelu SAEs"
    if kind not in get_args(Kind):
        raise InputError(f"the SAE {name} is of the kind {shown(kind)}; {supported}")
    if activation not in ("relu", "topk"):
        raise InputError(f"the SAE {name} uses {shown(activation)}; {supported}")
    if fields.get("hook_name_out"):
        raise InputError(f"{name} is a transcoder, which writes to another hook than it reads; only SAEs are read")
    return cast(Kind, kind)


def normalisation_of(name: str, fields: Fields) -> Normalisation:
    """What is done to each token as it comes. A fixed scale or whitening is folded into the weights instead."""
    given = fields.get("normalize_activations", "none")
    if given in (False, *SCALED, WHITENED):
        return "none"
    if given not in get_args(Normalisation):
        raise InputError(f"the SAE {name} has normalize_activations={shown(given)}, which Headwise does not know")
    return cast(Normalisation, given)


def subtracts_b_dec(fields: Fields) -> bool:
    return bool(fields.get("apply_b_dec_to_input", True))


def site_of(name: str, fields: Fields, config: Config) -> tuple[Site, int | None]:
    """With the one head that it reads, if it reads just one."""
    hook = fields.get("hook_name")
    if not isinstance(hook, str):
        raise InputError(f'the {CONFIG} of {name} names no hook; add one, as in "hook_name": "blocks.8.hook_resid_pre"')
    site = _hooked_site(hook, config)
    if site is None:
        last = sites.sites(config, "resid_post")[-1]
        raise InputError(
            f"the SAE {name} is for the hook {shown(hook)}. An SAE can read the residual stream, the output of "
            f"attention or an MLP, z, or the neurons, and this model's layers end at {hook_names(last)[0]}"
        )
    head = fields.get("hook_head_index")
    if head is not None and (site.kind != "z" or head not in range(config.n_heads)):
        raise InputError(f"the SAE {name} is for head {shown(head)} of {hook}, which this model does not have")
    return site, head


def _hooked_site(hook: str, config: Config) -> Site | None:
    """A hook goes by its name in TransformerLens or Headwise, or by that of a Hugging Face block or its MLP."""
    readable = [site for kind in _READABLE for site in sites.sites(config, kind)]
    for site in readable:
        if hook in hook_names(site) or hook == str(Component(site)):
            return site
    kinds = _IN_BLOCK if config.extras.post_norms else _IN_BLOCK | _SUBLAYERS
    match = _BLOCK.fullmatch(hook)
    if not match or match[2] not in kinds:
        return None
    site = Site(kinds[match[2]], int(match[1]))
    return site if site in readable else None


def can_centre(site: Site, config: Config) -> bool:
    """Only LayerNorm ignores the stream's mean, so TransformerLens centres no other model."""
    return site.kind in _CENTRED and (config.normalization_type or "").startswith("LN")


def require_known_centring(name: str, fields: Fields, site: Site, config: Config) -> None:
    """A folder of unknown origin may be a copy of a release whose centring only the catalogue knows."""
    major = re.match(r"\d+", str(fields.get("sae_lens_version")))
    is_old = not major or int(major[0]) < 6
    is_silent = "center_writing_weights" not in fields["loading"]
    if is_old and is_silent and fields.get("model_name") in CENTRED_MODELS and can_centre(site, config):
        to_function = "" if UNDER_COMMAND.get() else " to load_sae"
        raise InputError(
            f"the {CONFIG} of {name} does not say whether the SAE was trained on a centred stream. jbloom's "
            "GPT2-Small-SAEs-Reformatted were, for example. Name it as on the hub, owner/repository/folder, or give "
            f"{option('centre')} or {option('centre', False)}{to_function}"
        )


def is_centred(name: str, fields: Fields, site: Site, config: Config, asked: bool | None) -> bool:
    if site.kind == "z" and fields["loading"].get("fold_value_biases"):
        raise InputError(
            f"the SAE {name} was trained with fold_value_biases, which changes z; Headwise keeps a model's own biases"
        )
    if asked is None:
        return bool(fields["loading"].get("center_writing_weights")) and can_centre(site, config)
    if asked and not can_centre(site, config):
        raise InputError(
            f"{option('centre')} is for an SAE on the residual stream, or on what writes to it, in a model with "
            "LayerNorm"
        )
    return asked

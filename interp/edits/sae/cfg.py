"""What an SAE's config says: its kind, its normalisation, the site that it reads, and its centring."""

import json
import re
from pathlib import Path
from typing import Any, cast, get_args

from interp.edits.sae.autoencoder import Kind, Normalisation
from interp.edits.sae.catalogue import CENTRED_MODELS
from interp.edits.sae.stored import Fields
from interp.errors import UNDER_COMMAND, InputError, option, shown
from interp.models import sites
from interp.models.config import Config
from interp.models.downloads import first_line
from interp.models.hooks import hook_names
from interp.models.sites import Component, Site
from interp.textfiles import read_text

SCALED = (True, "expected_average_only_in")
WHITENED = "covariance_whitening"
"""With `SCALED`, values of `normalize_activations`. SAELens puts "none" once it has folded the change in."""

_CENTRED: tuple[sites.Kind, ...] = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
"""The sites that TransformerLens's `center_writing_weights` changes."""
_READABLE: tuple[sites.Kind, ...] = (*_CENTRED, "z", "neurons")
_RENAMED = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index", "activation_fn_str": "activation_fn"}
"""Fields as releases of SAELens before 6 called them."""
_BLOCK = re.compile(r"(?:blocks|transformer\.h|(?:gpt_neox|model|model\.language_model)\.layers)\.(\d+)(.*)")
_IN_BLOCK: dict[str, sites.Kind] = {
    **dict.fromkeys(("", ".hook_out"), "resid_post"),
    ".hook_in": "resid_pre",
    ".self_attn.o_proj.input": "z",
}
_SUBLAYERS: dict[str, sites.Kind] = {
    **dict.fromkeys((".mlp", ".mlp.hook_out"), "mlp_out"),
    **dict.fromkeys((".attn", ".self_attn", ".attention", ".attn.hook_out"), "attn_out"),
}
_POST_NORMS: dict[str, sites.Kind] = {".post_feedforward_layernorm": "mlp_out", ".post_attention_layernorm": "attn_out"}
"""Where norms follow attention and the MLP, it is their outputs that reach the stream."""


def read_json(path: Path) -> Fields:
    text = read_text(path)
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not an SAE's config in JSON: {first_line(error)}") from error


def flattened(source: Path | str, given: Fields, overrides: Fields) -> dict[str, Any]:
    """SAELens's config and its metadata as one mapping, without the fields that are null.

    Under `loading` are the options with which the model was loaded for training.
    """
    try:
        flat = {**given, **(given.get("metadata") or {}), **overrides}
        flat = {**(flat.get("activation_fn_kwargs") or {}), **flat}
        loading = {**(flat.get("model_from_pretrained_kwargs") or {})}
    except TypeError as error:
        raise InputError(f"{source} is not an SAE's config: {first_line(error)}") from error
    fields = {_RENAMED.get(key, key): value for key, value in flat.items() if value is not None}
    return fields | {"loading": loading}


def kind_of(name: str, fields: Fields) -> Kind:
    kind = fields.get("architecture", "standard")
    activation = fields.get("activation_fn", "relu")
    if kind == "standard" and activation == "topk":
        kind = "topk"
    if fields.get("hook_name_out") or "transcoder" in str(kind):
        raise transcoder(name)
    supported = "Headwise reads standard, topk, jumprelu and gated SAEs from files, and others as a sae_lens.SAE"
    if kind not in get_args(Kind):
        raise InputError(f"the SAE {name} is of the kind {shown(kind)}; {supported}")
    if activation not in ("relu", "topk"):
        raise InputError(f"the SAE {name} uses {shown(activation)}; {supported}")
    return cast(Kind, kind)


def transcoder(name: str) -> InputError:
    return InputError(f"{name} is a transcoder, which writes to another hook than it reads; only SAEs are read")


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


def site_of(name: str, fields: Fields, config: Config, asked: str | None) -> tuple[Site, int | None]:
    """With the one head that it reads, if it reads just one."""
    hook = asked or fields.get("hook_name")
    if not isinstance(hook, str):
        raise InputError(
            f"the SAE {name} names no hook, in its files or its folders' names; give one{_to_function()}, as in "
            f"{option('site', 'L8.resid_post')}"
        )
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
        if hook in (*hook_names(site), str(Component(site)), f"{Component(site)}.{site.kind}"):
            return site
    if hook == "hook_embed" and config.positional_embedding_type == "rotary":  # nothing is added to it
        return Site("resid_pre", 0)
    kinds = _IN_BLOCK | (_POST_NORMS if config.extras.post_norms else _SUBLAYERS)
    match = _BLOCK.fullmatch(hook.removesuffix(".output"))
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
        raise InputError(
            f"the config of {name} does not say whether the SAE was trained on a centred stream. jbloom's "
            "GPT2-Small-SAEs-Reformatted were, for example. Name it as on the hub, owner/repository/folder, or give "
            f"{option('centre')} or {option('centre', False)}{_to_function()}"
        )


def _to_function() -> str:
    return "" if UNDER_COMMAND.get() else " to load_sae"


def is_centred(name: str, fields: Fields, site: Site, config: Config, asked: bool | None) -> bool:
    loading = fields.get("loading", {})
    if site.kind == "z" and loading.get("fold_value_biases"):
        raise InputError(
            f"the SAE {name} was trained with fold_value_biases, which changes z; Headwise keeps a model's own biases"
        )
    if asked is None:
        return bool(loading.get("center_writing_weights")) and can_centre(site, config)
    if asked and not can_centre(site, config):
        raise InputError(
            f"{option('centre')} is for an SAE on the residual stream, or on what writes to it, in a model with "
            "LayerNorm"
        )
    return asked

"""Reading a sparse autoencoder as SAELens saves it, from a folder or the hub."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

import safetensors.torch
import torch
from torch import Tensor

from interp.arithmetic import exact
from interp.edits.sae import scaling
from interp.edits.sae.autoencoder import SAE, Kind, Normalisation
from interp.edits.sae.catalogue import CENTRED_MODELS, Origin, origin_of
from interp.errors import UNDER_COMMAND, InputError, option, shown
from interp.models import sites
from interp.models.adoption import as_model
from interp.models.config import Config
from interp.models.describe import describe
from interp.models.downloads import download_failure, first_line
from interp.models.hooks import hook_names
from interp.models.lens import Model
from interp.models.sites import Component, Site
from interp.textfiles import read_text

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
CENTRED: tuple[sites.Kind, ...] = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
"""The sites that TransformerLens's `center_writing_weights` changes."""
_READ: tuple[sites.Kind, ...] = (*CENTRED, "z", "neurons")
_RENAMED = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index", "activation_fn_str": "activation_fn"}
"""Fields as releases of SAELens before 6 called them."""
_SCALED, _WHITENED = (True, "expected_average_only_in"), "covariance_whitening"
"""Values of `normalize_activations`. SAELens replaces them with "none" once it has folded the change in."""
_BLOCK = re.compile(r"(?:blocks|transformer\.h|(?:gpt_neox|model|model\.language_model)\.layers)\.(\d+)(.*)")
_IN_BLOCK: dict[str, sites.Kind] = {"": "resid_post", ".hook_in": "resid_pre", ".hook_out": "resid_post"}
_SUBLAYERS: dict[str, sites.Kind] = {".mlp": "mlp_out", ".mlp.hook_out": "mlp_out", ".attn.hook_out": "attn_out"}


@exact
def load_sae(name: str | os.PathLike[str], model: Model, *, centre: bool | None = None) -> SAE:
    """Load a standard, TopK or JumpReLU sparse autoencoder, as SAELens saves it.

    Its activations are those of sae-lens, with the centring and scale of its catalogue or of a training checkpoint.

    Args:
        name: Its folder, or its place on the Hugging Face hub, as in `"owner/repository/blocks.8.hook_resid_pre"`.
        model: The model that it is for. An SAE for a site or width that the model lacks is refused.
        centre: Whether it was trained on a centred residual stream. By default, its config or the catalogue says.

    Returns:
        An SAE for `features`. `encode(x)` and `reconstruct(x)` apply it to activations at its `component`;
        `add(features, activation)` and `remove(features)` each give an `Edit`.
    """
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise InputError(f"expected an SAE's folder, or its name on the hub, not {shown(name)}")
    if not isinstance(centre, bool | None):
        raise InputError(f"centre is True or False, not {shown(centre)}")
    config, name = describe(as_model(model)), os.fspath(name)
    origin = origin_of(name)
    fields = _fields(_file(name, CONFIG), origin.overrides if origin else {})
    kind, normalisation = _kind(name, fields), _normalisation(name, fields)
    site, head = _site(name, fields, config)
    if isinstance(fields.get("d_in"), int):  # before a download of gigabytes
        _check_width(name, fields["d_in"], site, head, config)
    if centre is None and origin is None and normalisation != "layer_norm":
        _require_known_centring(name, fields, site, config)
    scaler = _scaler(name, fields, origin)
    path = _file(name, WEIGHTS)
    tensors = _folded(name, _tensors(path, kind), fields, scaler)
    k = fields.get("k") if kind == "topk" else None
    if kind == "topk" and not (isinstance(k, int) and 1 <= k <= len(tensors["W_dec"])):
        raise InputError(f"{path.with_name(CONFIG)} is of a TopK SAE, but has no k from 1 to {len(tensors['W_dec'])}")
    sae = SAE(
        name,
        site,
        head,
        kind,
        **tensors,  # type: ignore[arg-type]
        k=k,
        subtracts_b_dec=bool(fields.get("apply_b_dec_to_input", True)),
        normalisation=normalisation,
        centre=_centre(name, fields, site, config, centre),
        model_name=fields.get("model_name"),
        prepend_bos=fields.get("prepend_bos"),
    )
    check_fits(sae, config)
    return sae


def check_fits(sae: SAE, config: Config) -> None:
    sites.parse(sae.component, config)
    _check_width(sae.name, len(sae.W_enc), sae.site, sae.head, config)


def can_centre(site: Site, config: Config) -> bool:
    """Only LayerNorm ignores the stream's mean, so TransformerLens centres no other model."""
    return site.kind in CENTRED and (config.normalization_type or "").startswith("LN")


def _check_width(name: str, width: int, site: Site, head: int | None, config: Config) -> None:
    joined = site.kind == "z" and head is None
    if width != (own := (sites.features(config, site) or 0) * (config.n_heads if joined else 1)):
        raise InputError(
            f"the SAE {name} reads {width} features, but {Component(site, head)}{'.z' * joined} of this model has "
            f"{own}; it was trained on another model"
        )


def _optional_file(name: str, file: str) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return _file(name, file)
    except InputError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


def _file(name: str, file: str) -> Path:
    path, parts = Path(name), name.strip("/").split("/")
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds {CONFIG} and {WEIGHTS}")
    if path.is_dir():
        if not (path / file).is_file():
            inner = sorted(str(found.parent) for found in path.glob(f"*/{CONFIG}"))
            hint = f"choose one of the SAEs in it, such as {inner[0]}" if inner else "save it with SAELens's save_model"
            raise InputError(f"the folder {name} has no {file}; {hint}")
        return path / file
    if path.is_absolute() or len(parts) < 2 or Path(parts[0]).is_dir():
        raise InputError(f"there is no folder {name}; an SAE on the hub is named as in owner/repository/folder")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("/".join(parts[:2]), "/".join([*parts[2:], file])))
    except Exception as error:
        if failure := download_failure(error):
            raise InputError(f"cannot load {file} of the SAE {name}: {failure}") from error
        if not isinstance(error, OSError | ValueError):
            raise
        raise InputError(
            f"there is no folder {name}, and its {file} cannot be had from the hub ({first_line(error)}). An SAE "
            "there is named with its folder in the repository, as in owner/repository/blocks.8.hook_resid_pre"
        ) from error


def _fields(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The config and its metadata as one mapping, without the fields that are null."""
    text = read_text(path)
    try:
        given = json.loads(text)
        flat = {**given, **(given.get("metadata") or {}), **overrides}
        flat = {**(flat.get("activation_fn_kwargs") or {}), **flat}
        loading = {**(flat.get("model_from_pretrained_kwargs") or {})}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not an SAE's config in JSON: {first_line(error)}") from error
    return {_RENAMED.get(key, key): value for key, value in flat.items() if value is not None} | {"loading": loading}


def _kind(name: str, fields: Mapping[str, Any]) -> Kind:
    kind, activation = fields.get("architecture", "standard"), fields.get("activation_fn", "relu")
    kind = "topk" if (kind, activation) == ("standard", "topk") else kind
    if kind not in get_args(Kind) or activation not in ("relu", "topk"):
        unknown = f"is of the kind {shown(kind)}" if kind not in get_args(Kind) else f"uses {shown(activation)}"
        raise InputError(f"the SAE {name} {unknown}; Headwise reads standard, topk and jumprelu SAEs")
    if fields.get("hook_name_out"):
        raise InputError(f"{name} is a transcoder, which writes to another hook than it reads; only SAEs are read")
    return cast(Kind, kind)


def _normalisation(name: str, fields: Mapping[str, Any]) -> Normalisation:
    """What is done to each token as it comes. A fixed scale or whitening is folded into the weights instead."""
    given = fields.get("normalize_activations", "none")
    given = "none" if given in (False, *_SCALED, _WHITENED) else given
    if given not in get_args(Normalisation):
        raise InputError(f"the SAE {name} has normalize_activations={shown(given)}, which Headwise does not know")
    return cast(Normalisation, given)


def _scaler(name: str, fields: Mapping[str, Any], origin: Origin | None) -> scaling.Scaler:
    given = fields.get("normalize_activations")
    if path := _optional_file(name, scaling.SCALER):
        return scaling.read_scaler(path)
    if given == _WHITENED:
        return scaling.Scaler(has_whitening=True)
    if given not in _SCALED:
        return scaling.Scaler()
    if origin and origin.scale:
        return scaling.Scaler(origin.scale)
    raise InputError(
        f"the SAE {name} was trained on scaled activations (normalize_activations={shown(given)}), but the factor is "
        f"neither in its folder nor in sae-lens's catalogue. In a local copy, add {scaling.SCALER} with "
        '{"scaling_factor": FACTOR}; the factor is 1 if it has been folded into the weights'
    )


def _folded(name: str, tensors: scaling.Weights, fields: Mapping[str, Any], scaler: scaling.Scaler) -> scaling.Weights:
    """In sae-lens's order, on which the features' scale depends."""
    tensors = scaling.scaled(tensors, scaler.factor)
    if fields.get("rescale_acts_by_decoder_norm"):
        tensors = scaling.with_unit_decoder(tensors)
    if scaler.has_whitening is False:
        return tensors
    if not (path := _optional_file(name, scaling.WHITENING)):
        if scaler.has_whitening:
            raise InputError(
                f"the SAE {name} was trained on whitened activations, but has no {scaling.WHITENING}; use the SAE "
                "that SAELens saved when training ended, or the whole checkpoint"
            )
        return tensors
    whitening, width = _read_tensors(path), len(tensors["b_dec"])
    shapes = {"mean": (width,), "matrix": (width, width), "inverse_matrix": (width, width)}
    if {key: tensor.shape for key, tensor in whitening.items() if tensor.isfinite().all()} != shapes:
        raise InputError(f"{path} is damaged, or of another SAE: it should hold finite tensors of the shapes {shapes}")
    return scaling.whitened(tensors, whitening, bool(fields.get("apply_b_dec_to_input", True)))


def _site(name: str, fields: Mapping[str, Any], config: Config) -> tuple[Site, int | None]:
    """A hook goes by its name in TransformerLens or Headwise, or by that of a Hugging Face block or its MLP."""
    if not isinstance(hook := fields.get("hook_name"), str):
        raise InputError(f'the {CONFIG} of {name} names no hook; add one, as in "hook_name": "blocks.8.hook_resid_pre"')
    every = [site for kind in _READ for site in sites.sites(config, kind)]
    site = next((site for site in every if hook in (*hook_names(site), str(Component(site)))), None)
    known = _IN_BLOCK | ({} if config.extras.post_norms else _SUBLAYERS)
    if site is None and (match := _BLOCK.fullmatch(hook)) and match[2] in known:
        site = Site(known[match[2]], int(match[1]))
    if site is None or site not in every:
        last = sites.sites(config, "resid_post")[-1]
        raise InputError(
            f"the SAE {name} is for the hook {shown(hook)}. An SAE can read the residual stream, the output of "
            f"attention or an MLP, z, or the neurons, and this model's layers end at {hook_names(last)[0]}"
        )
    head = fields.get("hook_head_index")
    if head is not None and (site.kind != "z" or head not in range(config.n_heads)):
        raise InputError(f"the SAE {name} is for head {shown(head)} of {hook}, which this model does not have")
    return site, head


def _require_known_centring(name: str, fields: Mapping[str, Any], site: Site, config: Config) -> None:
    """A folder of unknown origin may be a copy of a release whose centring only the catalogue knows."""
    major = re.match(r"\d+", str(fields.get("sae_lens_version")))
    is_old = not major or int(major[0]) < 6
    is_silent = "center_writing_weights" not in fields["loading"]
    if is_old and is_silent and fields.get("model_name") in CENTRED_MODELS and can_centre(site, config):
        raise InputError(
            f"the {CONFIG} of {name} does not say whether the SAE was trained on a centred stream. jbloom's "
            "GPT2-Small-SAEs-Reformatted were, for example. Name it as on the hub, owner/repository/folder, or give "
            f"{option('centre')} or {option('centre', False)}{'' if UNDER_COMMAND.get() else ' to load_sae'}"
        )


def _centre(name: str, fields: Mapping[str, Any], site: Site, config: Config, asked: bool | None) -> bool:
    if site.kind == "z" and fields["loading"].get("fold_value_biases"):
        raise InputError(
            f"the SAE {name} was trained with fold_value_biases, which changes z; Headwise keeps a model's own biases"
        )
    if asked and not can_centre(site, config):
        raise InputError(
            f"{option('centre')} is for an SAE on the residual stream, or on what writes to it, in a model with "
            "LayerNorm"
        )
    said = bool(fields["loading"].get("center_writing_weights")) and can_centre(site, config)
    return said if asked is None else asked


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error


def _tensors(path: Path, kind: Kind) -> dict[str, Tensor]:
    found = {key: tensor.float() for key, tensor in _read_tensors(path).items()}
    if "log_threshold" in found:  # as a JumpReLU is trained
        found["threshold"] = found.pop("log_threshold").exp()
    if "scaling_factor" in found and torch.equal(found["scaling_factor"], torch.ones_like(found["scaling_factor"])):
        del found["scaling_factor"]
    axes = {"W_enc": "if", "b_enc": "f", "W_dec": "fi", "b_dec": "i"} | (
        {"threshold": "f"} if kind == "jumprelu" else {}
    )
    if odd := sorted(axes.keys() ^ found.keys()):
        fault = "lacks" if odd[0] in axes else "also holds"
        raise InputError(f"{path} {fault} {odd[0]}; a {kind} SAE has just {', '.join(axes)}")
    sizes = {"f": found["b_enc"].numel(), "i": found["b_dec"].numel()}
    for key, tensor in found.items():
        if list(tensor.shape) != (shape := [sizes[axis] for axis in axes[key]]):
            raise InputError(f"{path} has {key} of the shape {list(tensor.shape)}, where its biases call for {shape}")
        if not (tensor.isfinite() | (tensor.isposinf() if key == "threshold" else False)).all():
            raise InputError(f"{path} is damaged: {key} holds numbers that are not finite")
    return found

"""The layouts in which SAEs are published, each read as sae-lens reads it.

Its own readers of Gemma Scope and Llama Scope take no folder, and one needs the network even for cached files.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from interp.edits.sae import cfg, scaling, tensors
from interp.edits.sae.catalogue import Origin
from interp.edits.sae.locating import CONFIG, WEIGHTS, first_file, optional_file, required_file
from interp.edits.sae.stored import Fields, Stored, Weights
from interp.errors import InputError, shown

NO_PICKLES = "A .pt file can run code, and is never opened: if you trust it, load it with sae-lens, and pass that SAE"
_JUMPRELU = {"architecture": "jumprelu", "apply_b_dec_to_input": False, "prepend_bos": True}
_GEMMA_SITES = {
    **dict.fromkeys(("res", "resid_post"), "hook_resid_post"),
    **dict.fromkeys(("mlp", "mlp_out"), "hook_mlp_out"),
    **dict.fromkeys(("att", "attn_out"), "attn.hook_z"),
}
_LINEAR_NAMES = {"encoder.weight": "W_enc", "encoder.bias": "b_enc", "decoder.weight": "W_dec", "decoder.bias": "b_dec"}


def from_files(name: str, origin: Origin | None) -> Stored:
    """From a folder, or a name on the hub. Each layout has a file that shows it."""
    sign = first_file(name, list(_READERS))
    if sign is None:
        raise _no_layout(name)
    try:
        return _READERS[sign.name](name, sign, origin)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{sign} is not an SAE's config, or lacks a field: {error}") from error


def _no_layout(name: str) -> InputError:
    inner = sorted(str(found.parent) for sign in _READERS for found in Path(name).glob(f"*/{sign}"))
    hint = f"choose one of the SAEs in it, such as {inner[0]}" if inner else "give the folder of one SAE"
    return InputError(f"{name} has no {' or '.join(_READERS)}; {hint}. {NO_PICKLES}")


def _sae_lens(name: str, path: Path, origin: Origin | None) -> Stored:
    given = cfg.read_json(path)
    if "k" in given and not given.keys() & {"d_sae", "architecture", "metadata", "hook_name", "hook_point"}:
        return _sparsify(name, given)
    fields = cfg.flattened(path, given, origin.overrides if origin else {})

    def weights() -> Weights:
        scaler = tensors.find_scaler(name, fields, origin)
        file = required_file(name, WEIGHTS)
        return tensors.folded(
            name, tensors.checked(file, tensors.read(file), cfg.kind_of(name, fields)), fields, scaler
        )

    return Stored(name, fields, weights, may_hide_centring=origin is None)


def _sparsify(name: str, given: Fields) -> Stored:
    """EleutherAI's. The folder is named after the module whose output it reads, beside the config of its training."""
    folder = _whole_path(name)
    of_training = optional_file(folder.rpartition("/")[0], "config.json")
    training = cfg.read_json(of_training) if of_training else {}
    module = re.search(r"(?:[/.](?:layers|h)[._](\d+)([.\w]*)|/(embed_tokens|embed_in))(?:/seed\d+)?$", folder)
    fields = {
        "architecture": "topk",
        "activation_fn": "signed topk" if given.get("signed") else given.get("activation", "topk"),
        "k": given["k"],
        "d_in": given["d_in"],
        "hook_name": module and ("hook_embed" if module[3] else f"model.layers.{module[1]}{module[2]}"),
        "hook_name_out": given.get("transcode") or given.get("skip_connection") or training.get("transcode"),
        "model_name": training.get("model"),
    }

    def weights() -> Weights:
        file = required_file(name, "sae.safetensors")
        return tensors.checked(file, _from_linear_layers(tensors.read(file)), "topk")

    return Stored(name, fields, weights)


def _gemma_scope(name: str, path: Path, origin: Origin | None) -> Stored:
    """It has no config. Its repository's name says what it reads, and its folder's in which layer."""
    folder = _whole_path(name)
    release = re.search(r".*gemma-scope-(\d+b)-(?:pt|it)-(res|mlp|att|transcoders)\b", folder)
    layer = re.search(r"/(?:layer_(\d+)|embedding)/width_[^/]+/[^/]+$", folder)
    fields: dict[str, object] = dict(_JUMPRELU)
    is_embedding = layer is not None and layer[1] is None
    if release:
        fields["model_name"] = f"gemma-2-{release[1]}"
        fields["hook_name_out"] = release[2] == "transcoders"
    if is_embedding:
        fields["hook_name"] = "hook_embed"
    elif release and layer and release[2] in _GEMMA_SITES:
        fields["hook_name"] = f"blocks.{layer[1]}.{_GEMMA_SITES[release[2]]}"

    def weights() -> Weights:
        found = tensors.checked(path, _capitalised(tensors.read(path)), "jumprelu")
        if is_embedding:  # trained on it before Gemma multiplies it by the root of its width
            return scaling.scaled(found, len(found["b_dec"]) ** -0.5)
        return found

    return Stored(name, fields, weights)


def _gemma_scope_2(name: str, path: Path, origin: Origin | None) -> Stored:
    """Its config names a Hugging Face module. Some have none, and then the folders' names say what it reads."""
    given = cfg.read_json(path) if path.suffix == ".json" else {"architecture": "jump_relu", "hf_hook_point_in": None}
    hook = given["hf_hook_point_in"]
    is_transcoder = given.get("type", "sae") != "sae" or given.get("hf_hook_point_out") not in (None, hook)
    if place := re.search(r"/([a-z_]+?)(?:_all)?/layer_(\d+)_[^/]+$", _whole_path(name)):
        is_transcoder |= place[1] == "transcoder"
        if place[1] in _GEMMA_SITES:
            hook = f"blocks.{place[2]}.{_GEMMA_SITES[place[1]]}"
    fields = _JUMPRELU | {
        "architecture": str(given["architecture"]).replace("_", ""),
        "hook_name": hook,
        "hook_name_out": is_transcoder,
        "model_name": given.get("model_name"),
    }

    def weights() -> Weights:
        file = required_file(name, "params.safetensors")
        return tensors.checked(file, _capitalised(tensors.read(file)), "jumprelu")

    return Stored(name, fields, weights)


def _llama_scope(name: str, path: Path, origin: Origin | None) -> Stored:
    """Activations were scaled to a mean norm of the root of their width, and all features share one threshold."""
    given = cfg.read_json(path)
    hook = given["hook_point_in"]
    factor = given["d_model"] ** 0.5 / given["dataset_average_activation_norm"]["in"]
    threshold = given["jump_relu_threshold"] * factor
    if not factor > 0:
        raise InputError(f"{path} has the activation norm {shown(given['dataset_average_activation_norm'])}")
    fields = _JUMPRELU | {
        "d_in": given["d_model"],
        "hook_name": hook,
        "hook_name_out": given.get("hook_point_out") not in (None, hook),
    }

    def weights() -> Weights:
        file = required_file(name, "checkpoints/final.safetensors")
        found = tensors.checked(file, _from_linear_layers(tensors.read(file)), "standard")
        found["threshold"] = threshold / found["W_dec"].norm(dim=1)  # it applies to an activation times this norm
        return scaling.scaled(found, (origin and origin.scale) or factor)

    return Stored(name, fields, weights)


def _whole_path(name: str) -> str:
    """A link is not followed, since the names on the way to it are what count."""
    return Path(os.path.abspath(name)).as_posix() if Path(name).is_dir() else name.strip("/")  # noqa: PTH100


def _capitalised(found: Weights) -> Weights:
    return {key.replace("w_", "W_"): tensor for key, tensor in found.items()}


def _from_linear_layers(found: Weights) -> Weights:
    """torch stores such a layer's matrix transposed."""
    return {_LINEAR_NAMES.get(key, key): each.T if key.endswith(".weight") else each for key, each in found.items()}


_READERS: dict[str, Callable[[str, Path, Origin | None], Stored]] = {
    CONFIG: _sae_lens,
    "hyperparams.json": _llama_scope,
    "config.json": _gemma_scope_2,
    "params.safetensors": _gemma_scope_2,
    "params.npz": _gemma_scope,
}
"""By the file that shows the layout. Configs come first, so that a refusal costs no long download."""
FILES = (*_READERS, WEIGHTS, "sae.safetensors", "final.safetensors")

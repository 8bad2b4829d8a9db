"""Weights out of any model and into ours, always under the names that TransformerLens 3 gives them."""

from typing import Any

import torch
from torch import Tensor

from interp.errors import InputError
from interp.models.config import Config
from interp.models.describe import describe, family_of, is_ours, is_t5
from interp.models.families import Family
from interp.models.lens import Model, inner, is_bridge, is_native
from interp.models.model_state import ModelState
from interp.models.precision import widened
from interp.models.sites import output_stack, sites
from interp.models.weight_names import ROTARY, State, attention_name, block_name, final_norm_name, norm_name, shapes


def read_state(model: Model) -> State:
    """The model's weights, as views where it keeps them so. Those it lacks, or keeps in some other form, are absent."""
    if isinstance(model, ModelState):
        return dict(model.tensors)
    config = describe(model)
    if is_bridge(model):
        state = _bridge_state(model, config)
    else:  # grouped-query attention keeps its own keys and values behind an underscore
        state = {name.replace("._", "."): tensor for name, tensor in model.named_parameters()}
    if config.has_encoder and not is_ours(model) and _scales_output(model):
        state["unembed.W_U"] = state["unembed.W_U"] * config.d_model**-0.5
    if config.positional_embedding_type == "rotary":
        state |= _rotary_frequencies(model, config)
    return {name: tensor.detach() for name, tensor in state.items()}


def write_state(model: Model, config: Config, state: State) -> None:
    """Copy weights into a model built from `config`. Every name and shape must match."""
    check_state(config, state)
    targets = _native_state(model, config) if is_bridge(model) else read_state(model)
    with torch.no_grad():
        for name, tensor in state.items():
            targets[name].copy_(tensor)


def check_state(config: Config, state: State) -> None:
    expected, found = shapes(config), {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise InputError(
                f"weight {name} should be {expected.get(name, 'absent')}, but is {found.get(name, 'absent')}"
            )


def _find(root: Any, path: str) -> Any:
    for part in path.split("."):
        try:
            root = getattr(root, part)
        except (AttributeError, NotImplementedError):
            return None
    return root


def _bridge_state(model: Model, config: Config) -> State:
    if is_native(model):
        return _native_state(model, config)

    def bridged(name: str) -> str:
        if name.startswith("decoder."):
            name = name.replace(".attn", ".self_attn")
        return name.replace("coder.", "coder_blocks.").replace("_final_ln", "_ln_final")

    paths = {"embed.W_E": "embed.weight", "unembed.b_U": "unembed.bias"}
    if config.positional_embedding_type == "standard":
        paths["pos_embed.W_pos"] = "pos_embed.weight"
    for name in map(attention_name, sites(config, "z")):
        paths |= {f"{name}.{kind}_{letter}": f"{bridged(name)}.{kind}_{letter}" for kind in "Wb" for letter in "QKVO"}
    for name in (block_name(site) + ".mlp" for site in sites(config, "mlp_out")):
        paths |= {f"{name}.{part}": f"{bridged(name)}.{part}" for part in ("W_in", "W_gate", "W_out", "b_in", "b_out")}
    for name in [*map(norm_name, sites(config, "z") + sites(config, "mlp_out")), final_norm_name(output_stack(config))]:
        paths |= {f"{name}.w": f"{bridged(name)}.weight", f"{name}.b": f"{bridged(name)}.bias"}
    state = {name: tensor for name, path in paths.items() if isinstance(tensor := _find(model, path), Tensor)}
    if "pos_embed.W_pos" in state:  # OPT's table starts with two rows that stand for no position
        state["pos_embed.W_pos"] = state["pos_embed.W_pos"][_find(model, "pos_embed.original_component.offset") or 0 :]
    if isinstance(unembedding := _find(model, "unembed.weight"), Tensor):
        state["unembed.W_U"] = unembedding.T
    return _with_family_norms(state, model, config, family) if (family := family_of(model)) else state


def _with_family_norms(state: State, model: Model, config: Config, family: Family) -> State:
    found: dict[str, Any] = dict(state)
    for layer in range(config.n_layers):
        block = model.blocks[layer].original_component
        for ours, theirs in family.norms.items():
            for part, stored in (("w", "weight"), ("b", "bias")):
                found[f"blocks.{layer}.{ours}.{part}"] = theirs and _find(block, f"{theirs}.{stored}")
    return {
        name: widened(tensor) + family.gain_offset if family.gain_offset and name.endswith(".w") else tensor
        for name, tensor in found.items()
        if isinstance(tensor, Tensor)
    }


def _native_state(model: Model, config: Config) -> State:
    """Views of a `boot_native` model's `nn.Linear` weights, so that writing to them writes to the model."""
    state = {
        "embed.W_E": model.embed.weight,
        "pos_embed.W_pos": _find(model, "pos_embed.weight"),
        "unembed.W_U": model.unembed.weight.T,
        "unembed.b_U": _find(model, "unembed.bias"),
    }
    norms = {"ln_final": model.ln_final}
    for layer, block in enumerate(model.blocks):
        name = f"blocks.{layer}"
        norms |= {f"{name}.{norm}": _find(block, norm) for norm in ("ln1", "ln2")}
        for letter in "QKV":
            linear = getattr(block.attn, letter.lower())
            state[f"{name}.attn.W_{letter}"] = linear.weight.view(-1, config.d_head, config.d_model).mT
            state[f"{name}.attn.b_{letter}"] = linear.bias.view(-1, config.d_head)
        state[f"{name}.attn.W_O"] = block.attn.o.weight.view(config.d_model, -1, config.d_head).permute(1, 2, 0)
        state[f"{name}.attn.b_O"] = block.attn.o.bias
        for part in ("in", "gate", "out"):
            if (linear := _find(block, f"mlp.{part}")) is not None:
                state |= {f"{name}.mlp.W_{part}": linear.weight.T, f"{name}.mlp.b_{part}": linear.bias}
    for name, norm in norms.items():
        state |= {f"{name}.w": _find(norm, "weight"), f"{name}.b": _find(norm, "bias")}
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}


def _scales_output(model: Model) -> bool:
    """T5 shrinks the residual stream before an unembedding that is tied to the embedding."""
    settings = model.original_model.config if is_bridge(model) else model.cfg
    return is_t5(model) and getattr(settings, "scale_decoder_outputs", settings.tie_word_embeddings)


def _rotary_frequencies(model: Model, config: Config) -> State:
    """Read from the model's own tables, so that every way of scaling them is covered."""
    every = dict(inner(model).named_buffers())
    buffers = {name.rpartition(".")[2]: buffer for name, buffer in every.items()}
    layers = [attention_name(site) for site in sites(config, "z")]

    def of_tables(sin: Tensor, cos: Tensor) -> Tensor:
        angles = torch.atan2(sin[1], cos[1])
        return angles[::2] if config.rotary_adjacent_pairs else angles[: len(angles) // 2]

    for name in ("original_inv_freq", "inv_freq"):  # under LongRoPE, the second depends on the last input
        if name in buffers:
            return {ROTARY: buffers[name]}
    if any(name.endswith("attention_inv_freq") for name in buffers):
        kinds = model.original_model.config.get_text_config().layer_types
        return {f"{name}.{ROTARY}": buffers[f"{kind}_inv_freq"] for name, kind in zip(layers, kinds, strict=True)}
    if getattr(model.cfg, "rotary_base_local", None) and not is_bridge(model):
        tables = {name: (every[f"{name}.rotary_sin"], every[f"{name}.rotary_cos"]) for name in layers}
        return {f"{name}.{ROTARY}": of_tables(*own) for name, own in tables.items()}
    for sin, cos in (("rotary_sin", "rotary_cos"), ("sin_cached", "cos_cached")):
        if sin in buffers and len(buffers[sin]) > 1:
            return {ROTARY: of_tables(buffers[sin], buffers[cos])}
    return {}

"""The weights that TransformerLens has no names for, read in place from a Hugging Face model's own modules."""

from typing import Any

from torch import Tensor

from interp.models.adapters.lens_model import find
from interp.models.config import Config
from interp.models.expert_hooks import experts_in
from interp.models.families import Family
from interp.models.layers import Attention, Experts
from interp.models.precision import widened

Found = dict[str, Tensor | None]
"""By our name within the block. None for a weight that the model lacks."""


def of_block(block: Any, family: Family, config: Config, number: int) -> Found:
    layer = config.layer(number)
    found: Found = {"attn.sinks": find(block, "self_attn.sinks")} if family.sinks else {}
    for ours, theirs in family.norms.items():
        for part, stored in (("w", "weight"), ("b", "bias")):
            found[f"{ours}.{part}"] = None if theirs is None else find(block, f"{theirs}.{stored}")
    if family.own_projections:
        found |= _projections(block.self_attn, config.attention(number))
    if family.mixture and isinstance(layer.mlp, Experts):
        found |= _mixture(block, find(block, family.mixture.router), config.d_model)
    if config.extras.ple_width:
        found["ple.W_gate"] = block.per_layer_input_gate.weight.T
        found["ple.W_out"] = block.per_layer_projection.weight.T
        found["ple.norm.w"] = block.post_per_layer_input_norm.weight
    if family.scales_stream:
        found["stream_scale"] = block.layer_scalar
    return found


def per_layer_embeddings(decoder: Any) -> Found:
    """Gemma 4's. Each has the features of all layers side by side."""
    return {
        "ple.W_E": decoder.embed_tokens_per_layer.weight,
        "ple.W_in": decoder.per_layer_model_projection.weight.T,
        "ple.norm.w": decoder.per_layer_projection_norm.weight,
    }


def _projections(module: Any, attention: Attention) -> Found:
    """A layer with no projection for values takes them from that of its keys."""
    inputs = {"Q": module.q_proj}
    if attention.keys_from is None:
        inputs |= {"K": module.k_proj, "V": module.k_proj if module.v_proj is None else module.v_proj}
    found: Found = {}
    by_head = (-1, attention.d_head)
    for letter, linear in inputs.items():
        found[f"attn.W_{letter}"] = linear.weight.unflatten(0, by_head).mT
        found[f"attn.b_{letter}"] = None if linear.bias is None else linear.bias.unflatten(0, by_head)
    return found | {"attn.W_O": module.o_proj.weight.T.unflatten(0, by_head), "attn.b_O": module.o_proj.bias}


def _mixture(block: Any, router: Any, d_model: int) -> Found:
    """An expert's matrices are `[out, in]`."""
    experts = experts_in(block)
    inward, outward = experts.gate_up_proj, experts.down_proj
    found: Found = {
        "mlp.W_experts_in": inward.mT if experts.is_transposed else inward,
        "mlp.b_experts_in": find(experts, "gate_up_proj_bias"),
        "mlp.W_experts_out": outward.mT if experts.is_transposed else outward,
        "mlp.b_experts_out": find(experts, "down_proj_bias"),
    }
    if find(router, "proj") is None:
        return found | {"mlp.W_router": router.weight, "mlp.b_router": find(router, "bias")}
    gain = widened(router.scale) * d_model**-0.5
    return found | {"mlp.W_router": router.proj.weight, "ln2_router.w": gain, "mlp.gains": router.per_expert_scale}

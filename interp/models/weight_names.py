"""The names and shapes of a model's weights, as TransformerLens 3 has them."""

import torch
from torch import Tensor

from interp.models.config import Config
from interp.models.sites import Site, Stack, sites

State = dict[str, Tensor]


ROTARY = "rotary.frequencies"
"""The key of a pretrained model's rotary frequencies in a `State`. They are not trained, and never saved.

Where layers differ, each has its own, under this name after that of its attention.
"""


def block_name(site: Site) -> str:
    return {"": "blocks", "enc": "encoder"}.get(site.stack, "decoder") + f".{site.layer}"


def attention_name(site: Site) -> str:
    return block_name(site) + (".cross_attn" if site.stack == "cross" else ".attn")


def norm_name(site: Site) -> str:
    """The norm before the attention or the MLP that a site belongs to."""
    if site.kind in ("neurons", "mlp_out"):
        return block_name(site) + (".ln3" if site.stack == "dec" else ".ln2")
    return block_name(site) + (".ln2" if site.stack == "cross" else ".ln1")


def post_norm_name(site: Site) -> str:
    """The norm after it, in the models that have one."""
    return norm_name(site) + "_post"


def stream_scale(state: State, layers: range) -> Tensor | float:
    """What these layers together multiply the stream by. Only Gemma 4's do."""
    scales = [state[name] for layer in layers if (name := f"blocks.{layer}.stream_scale") in state]
    return torch.cat(scales).prod() if scales else 1.0


def final_norm_name(stack: Stack) -> str:
    return {"": "ln_final", "enc": "encoder_final_ln"}.get(stack, "decoder_final_ln")


def position_name(stack: Stack) -> str:
    return "encoder_pos_embed.W_pos" if stack == "enc" else "pos_embed.W_pos"


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The name and shape of each weight of a model that Headwise builds."""
    c = config
    found: dict[str, tuple[int, ...]] = {"embed.W_E": (c.d_vocab, c.d_model), "unembed.W_U": (c.d_model, c.outputs)}
    stacks: list[Stack] = ["enc", "dec"] if c.has_encoder else [""]
    if c.positional_embedding_type == "standard":
        found |= {position_name(stack): (c.n_ctx, c.d_model) for stack in stacks}
    for site in sites(c, "z"):
        name = attention_name(site)
        for letter, heads in (("Q", c.n_heads), ("K", c.kv_heads), ("V", c.kv_heads)):
            found |= {f"{name}.W_{letter}": (heads, c.d_model, c.d_head), f"{name}.b_{letter}": (heads, c.d_head)}
        found |= {f"{name}.W_O": (c.n_heads, c.d_head, c.d_model), f"{name}.b_O": (c.d_model,)}
    for site in sites(c, "mlp_out"):
        name = block_name(site) + ".mlp"
        found |= {f"{name}.W_in": (c.d_model, c.d_mlp), f"{name}.W_out": (c.d_mlp, c.d_model)}
        if c.gated_mlp:
            found[f"{name}.W_gate"] = (c.d_model, c.d_mlp)
        else:
            found |= {f"{name}.b_in": (c.d_mlp,), f"{name}.b_out": (c.d_model,)}
    norms = [norm_name(site) for site in sites(c, "z") + sites(c, "mlp_out")] + [final_norm_name(s) for s in stacks]
    parts = {"LN": "wb", "RMS": "w"}.get(c.normalization_type or "", "")
    return found | {f"{norm}.{part}": (c.d_model,) for norm in norms for part in parts}

"""A bridge from `boot_native`, which is TransformerLens 4's own transformer. It ignores some of its config."""

from dataclasses import replace

from torch import Tensor

from interp.models.adapters.bridge import Bridge
from interp.models.adapters.lens_model import find
from interp.models.config import Config
from interp.models.weight_names import State


class NativeBridge(Bridge):
    def _shape(self) -> Config:
        config = super()._shape()
        return replace(config, attn_scale=self._attn_scale(), parallel_attn_mlp=False, rotary_adjacent_pairs=True)

    def _scales_scores_by_layer(self) -> bool:
        return False

    def _weights(self) -> State:
        """Views of its `nn.Linear` weights, so that writing to them writes to the model."""
        model = self.module
        config = self.config
        state = {
            "embed.W_E": model.embed.weight,
            "pos_embed.W_pos": find(model, "pos_embed.weight"),
            "unembed.W_U": model.unembed.weight.T,
            "unembed.b_U": find(model, "unembed.bias"),
        }
        norms = {"ln_final": model.ln_final}
        for layer, block in enumerate(model.blocks):
            name = f"blocks.{layer}"
            norms |= {f"{name}.{norm}": find(block, norm) for norm in ("ln1", "ln2")}
            for letter in "QKV":
                linear = getattr(block.attn, letter.lower())
                state[f"{name}.attn.W_{letter}"] = linear.weight.view(-1, config.d_head, config.d_model).mT
                state[f"{name}.attn.b_{letter}"] = linear.bias.view(-1, config.d_head)
            state[f"{name}.attn.W_O"] = block.attn.o.weight.view(config.d_model, -1, config.d_head).permute(1, 2, 0)
            state[f"{name}.attn.b_O"] = block.attn.o.bias
            for part in ("in", "gate", "out"):
                if (linear := find(block, f"mlp.{part}")) is not None:
                    state |= {f"{name}.mlp.W_{part}": linear.weight.T, f"{name}.mlp.b_{part}": linear.bias}
        for name, norm in norms.items():
            state |= {f"{name}.w": find(norm, "weight"), f"{name}.b": find(norm, "bias")}
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}

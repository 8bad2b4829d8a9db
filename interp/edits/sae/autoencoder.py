"""A sparse autoencoder on one site of a model, and the edits that its features make."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from interp.arithmetic import exact
from interp.edits.edit import Edit
from interp.edits.operations import Operation, Rows, Tokens, finite_number
from interp.edits.positions import Positions
from interp.errors import InputError, shown
from interp.models.sites import Component, Site, split_names

Kind = Literal["standard", "topk", "jumprelu", "gated"]
Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]
Features = int | str | Iterable[int | str]
"""By number or by name: `123`, `"F123"`, `"F123,F45"`, or a list of these."""


@dataclass(frozen=True, eq=False, repr=False)
class SAE:
    """A sparse autoencoder, as `load_sae` gives it. Its weights have the names and shapes that SAELens uses."""

    name: str
    site: Site
    head: int | None
    """At `z`, the one head that it reads; None for all the layer's, side by side."""
    kind: str
    """A `Kind`, or with an `encoder` any of sae-lens's architectures."""
    W_enc: Float[Tensor, "input feature"]
    b_enc: Float[Tensor, " feature"]
    W_dec: Float[Tensor, "feature input"]
    b_dec: Float[Tensor, " input"]
    threshold: Float[Tensor, " feature"] | None = None
    """Of a JumpReLU. A gated SAE is one too, once its gates are written as thresholds."""
    k: int | None = None
    subtracts_b_dec: bool = True
    normalisation: Normalisation = "none"
    centre: bool = False
    """Whether each token's activation first loses its own mean, as in a model with centred writing weights."""
    model_name: str | None = None
    prepend_bos: bool | None = None
    encoder: Any = None
    """A `sae_lens.SAE` on the CPU, which computes the features in place of `W_enc` and `b_enc`."""
    _moved: dict[tuple[str, torch.device], Tensor] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.W_dec)

    def __repr__(self) -> str:
        return f"<SAE {self.name}: {self.kind}, {len(self):,} features at {self.component}>"

    @property
    def component(self) -> str:
        """Where it reads, by the name that `activations` and `Edit` take."""
        name = str(Component(self.site, self.head))
        return f"{name}.z" if self.site.kind == "z" and self.head is None else name

    @exact
    def encode(self, x: Tensor) -> Float[Tensor, "*token feature"]:
        """The features' activations, from what `activations(model, data, sae.component)` gives."""
        return self.parts(x)[0]

    @exact
    def reconstruct(self, x: Tensor) -> Tensor:
        """What the SAE makes of an activation, in the same shape and on the model's own scale."""
        return self.decoded(*self.parts(x)).reshape(x.shape)

    def remove(self, features: Features, positions: Positions = None) -> Edit:
        """An edit that takes these features out, and keeps the others and the reconstruction error.

        Without `positions` it edits every token but a BOS at the start.
        """
        return Edit(self.component, RemoveFeatures(self, self.numbers(features)), positions)

    def add(self, features: Features, activation: float, positions: Positions = None) -> Edit:
        """An edit that raises each of these features' activations by `activation`. Positions are as in `remove`."""
        amount = finite_number("the activation to add", activation)
        return Edit(self.component, AddFeatures(self, self.numbers(features), amount), positions)

    def numbers(self, features: Features) -> tuple[int, ...]:
        """The numbers of some features, each once."""
        given: Any = features.tolist() if isinstance(features, Tensor) else features
        if isinstance(given, str) or not isinstance(given, Iterable):
            given = [given]
        found = []
        for name in split_names([str(item) for item in given]):
            match = re.fullmatch(r"[Ff]?([0-9]{1,9})", name)
            if not match or int(match[1]) >= len(self):
                raise InputError(f"this SAE has no feature {shown(name)}; it has F0 to F{len(self) - 1}")
            found.append(int(match[1]))
        if not found:
            raise InputError(f"no feature was named; this SAE has F0 to F{len(self) - 1}")
        return tuple(dict.fromkeys(found))

    def parts(self, x: Tensor, only: list[int] | Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The activations of all features or `only` some, and the scale and shift that take a decoded vector back."""
        x, scale, shift = self.normalised(x)
        wanted = slice(None) if only is None else only
        if self.encoder is not None:
            return self.encoder.encode(x.cpu()).to_dense().to(x)[..., wanted], scale, shift
        if self.subtracts_b_dec:
            x = x - self.weight("b_dec", x)
        if self.k is not None:  # features compete, so all are needed
            top = (x @ self.weight("W_enc", x) + self.weight("b_enc", x)).topk(self.k)
            active = x.new_zeros(*x.shape[:-1], len(self)).scatter(-1, top.indices, top.values.relu())
            return active[..., wanted], scale, shift
        before = x @ self.weight("W_enc", x)[:, wanted] + self.weight("b_enc", x)[wanted]
        active = before.relu()
        if self.threshold is not None:
            active = active * (before > self.weight("threshold", x)[wanted])
        return active, scale, shift

    def decoded(self, active: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """From the `parts` of all features."""
        return (active @ self.weight("W_dec", active) + self.weight("b_dec", active)) * scale + shift

    def normalised(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the encoder reads, with its scale and shift."""
        width = len(self.W_enc)
        if self.site.kind == "z" and x.ndim > 1 and x.shape[-1] != width:
            x = x.flatten(-2)  # the heads, side by side
        if x.shape[-1] != width:
            raise InputError(f"this SAE reads {width} features at {self.component}, but was given {x.shape[-1]}")
        if x.dtype != torch.float64:
            x = x.float()
        shift = x.mean(-1, keepdim=True)
        if not self.centre and self.normalisation != "layer_norm":
            shift = torch.zeros_like(shift)
        x = x - shift
        if self.normalisation == "layer_norm":
            scale = x.std(-1, keepdim=True)
            return x / (scale + 1e-5), scale, shift
        scale = torch.ones_like(shift)
        if self.normalisation == "constant_norm_rescale":
            scale = x.norm(dim=-1, keepdim=True) / width**0.5
            scale = scale.masked_fill(scale == 0, 1)
        return x / scale, scale, shift

    def weight(self, name: str, like: Tensor) -> Tensor:
        """On the device of `like`, where it is moved once."""
        if (name, like.device) not in self._moved:
            self._moved[name, like.device] = getattr(self, name).to(like.device)
        return self._moved[name, like.device].to(torch.promote_types(like.dtype, torch.float32))


@dataclass(frozen=True, eq=False)
class _OfSAE(Operation):
    sae: SAE
    features: tuple[int, ...] = ()
    selective = spares_bos = True

    @property
    def joins_heads(self) -> bool:
        return self.sae.site.kind == "z" and self.sae.head is None

    @property
    def constants(self) -> tuple[Tensor, ...]:
        return (self._numbers,)

    @cached_property
    def _numbers(self) -> Tensor:
        return torch.tensor(self.features, dtype=torch.long)


class RemoveFeatures(_OfSAE):
    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        chosen = tokens.on_device(self._numbers)
        active, scale, _ = self.sae.parts(x, chosen)
        written = active @ self.sae.weight("W_dec", x)[chosen] * scale
        return x - written.reshape(x.shape)


@dataclass(frozen=True, eq=False)
class AddFeatures(_OfSAE):
    activation: float = 1.0

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        direction = self.sae.weight("W_dec", x)[tokens.on_device(self._numbers)].sum(0)
        _, scale, _ = self.sae.normalised(x)
        return x + (self.activation * direction * scale).reshape(x.shape)


class Splice(_OfSAE):
    """The activation becomes its reconstruction, and so loses the error."""

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        return torch.cat([self.sae.reconstruct(part) for part in x.split(tokens_at_once(self.sae))])


def tokens_at_once(sae: SAE) -> int:
    """So that all their features' activations take about 32 MB."""
    return max(1, 8_000_000 // len(sae))

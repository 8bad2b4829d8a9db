"""What one layer is made of: a mixer, which moves information between tokens, and an MLP."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Attention:
    n_heads: int
    kv_heads: int
    d_head: int
    window: int | None = None
    """How many tokens a query sees, its own included; None for all, or where the family is not one we know."""


@dataclass(frozen=True)
class OtherMixer:
    """A convolution, a state-space model or linear attention. It has an output, and no heads."""


@dataclass(frozen=True)
class Dense:
    width: int


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. It has an output, and no one layer of neurons."""


@dataclass(frozen=True)
class Layer:
    mixer: Attention | OtherMixer | None
    mlp: Dense | Experts | None
    beside: OtherMixer | None = None
    """A second mixer, which reads the same stream as attention, as in Falcon-H1."""

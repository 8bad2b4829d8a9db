"""What one layer is made of: a mixer, which moves information between tokens, and an MLP."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Attention:
    n_heads: int
    kv_heads: int
    d_head: int
    window: int | None = None
    """How many tokens a query sees, its own included; None for all, or where the family is not one we know."""
    keys_from: int | None = None
    """The earlier layer whose keys and values it uses, if it has none of its own."""


@dataclass(frozen=True)
class OtherMixer:
    """A convolution, a state-space model or linear attention. It has an output, and no heads."""


@dataclass(frozen=True)
class Dense:
    width: int


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Their neurons cannot be named."""

    count: int = 0
    """0 if the model keeps them in a form of its own, so that neither they nor the router can be named."""
    shared: Dense | None = None
    """Gemma 4 also gives every token to a dense MLP, whose neurons are the layer's."""


@dataclass(frozen=True)
class Layer:
    mixer: Attention | OtherMixer | None
    mlp: Dense | Experts | None
    beside: OtherMixer | None = None
    """A second mixer, which reads the same stream as attention, as in Falcon-H1."""

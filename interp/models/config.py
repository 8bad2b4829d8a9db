"""The shape of a model, in TransformerLens's words plus the few fields that its config lacks."""

from dataclasses import dataclass
from typing import Literal

from interp.models.layers import Attention, Dense, Layer

Architecture = Literal["decoder", "encoder-decoder", "classifier", "masked"]


@dataclass(frozen=True)
class Routing:
    """How a mixture chooses its experts, and what they compute."""

    active: int
    """How many each token is sent to."""
    renormalised: bool
    """Whether the softmax is over those alone."""
    clamped_swiglu: tuple[float, float] | None = None
    """The slope and the limit of gpt-oss's activation, whose gates and values alternate."""


@dataclass(frozen=True)
class Extras:
    """What pretrained families add to a plain block. No task builds a model with these, so no run stores them."""

    windows: tuple[int | None, ...] = ()
    """For each layer, the `window` of its `Attention`."""
    keys_from: tuple[int | None, ...] = ()
    """For each layer, the `keys_from` of its `Attention`."""
    qk_norm: Literal["head", "all"] | None = None
    """Whether queries and keys are normalised, and if so each head's alone or all heads' together."""
    value_norm: bool = False
    """Whether each head's values are normalised."""
    sinks: bool = False
    """Whether each head has one more score in its softmax, which stands for no token."""
    pre_norms: bool = True
    """Whether attention and the MLP read a normalised stream."""
    post_norms: bool = False
    """Whether an RMS norm stands between each one's output and the stream."""
    embed_scale: float = 1.0
    embedded_as: tuple[tuple[int, int], ...] = ()
    """Tokens that take another's embedding, each with that other."""
    ple_width: int = 0
    """Of per-layer embeddings: at the end of each layer, the stream gates a further embedding of the token."""
    scales_stream: bool = False
    """Whether each layer ends by multiplying the stream by a number of its own."""
    rotary_scales: tuple[float, ...] = ()
    """For each layer. YaRN and LongRoPE lengthen the part of a query or key that they rotate."""
    routing: Routing | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    """A soft cap `c` turns `x` into `c * tanh(x / c)`."""
    layers: tuple[Layer, ...] = ()
    """Each layer, if any is other than the attention and dense MLP that the config's fields describe."""


PLAIN = Extras()


@dataclass(frozen=True)
class Config:
    """The shape of a model, which a `Task` gives. Fields that TransformerLens also has mean the same as there.

    Attributes:
        d_mlp: 0 for an attention-only model.
        architecture: `"decoder"`, `"encoder-decoder"` (with `n_encoder_layers`) or `"classifier"` (with `d_vocab_out`).
        positional_embedding_type: `"standard"` (learned) or `"rotary"`. A classifier or encoder-decoder also takes
            `"sinusoidal"`, `"alibi"` and `"none"`.
        cross_attention: `"dot"`, `"mean"` for uniform attention over the source, or `"dummy"` for none.
        summary: Whether the mean of the encoder's output is added to the decoder's first embedding.
        window_size: A token sees only tokens fewer than this many places away.
        pooling: A classifier's verdict: the `"mean"` over positions, or with `"min"` that of the position least sure of
            the last class.
    """

    d_vocab: int
    n_ctx: int
    d_model: int
    n_layers: int
    n_heads: int
    d_head: int
    d_mlp: int = 0
    """0 for an attention-only model."""
    d_vocab_out: int | None = None
    act_fn: str = "relu"
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = "LN"
    eps: float = 1e-5
    positional_embedding_type: str = "standard"
    """`standard` (learned) or `rotary`; a classifier or encoder-decoder also takes `sinusoidal`, `alibi`, `none`."""
    attention_dir: Literal["causal", "bidirectional"] = "causal"
    attn_scale: float | None = None
    """What attention scores are divided by; the root of `d_head` unless given."""
    n_key_value_heads: int | None = None
    gated_mlp: bool = False
    parallel_attn_mlp: bool = False
    rotary_adjacent_pairs: bool = False

    architecture: Architecture = "decoder"
    n_encoder_layers: int = 0
    cross_attention: Literal["dot", "mean", "dummy"] = "dot"
    """How a decoder reads the source: by scaled dot product, uniformly, or not at all."""
    summary: bool = False
    """Whether the mean of the encoder's output is added to the decoder's first embedding."""
    window_size: int | None = None
    """A token sees only tokens fewer than this many places away."""
    pooling: Literal["mean", "min"] = "mean"
    """A classifier's verdict: the mean over positions, or that of the position least sure of the last class."""

    @property
    def extras(self) -> Extras:
        return PLAIN

    @property
    def layers(self) -> tuple[Layer, ...]:
        """What each layer is made of. An encoder's layers are like the decoder's of the same number."""
        return tuple(self.layer(number) for number in range(max(self.n_layers, self.n_encoder_layers)))

    def layer(self, number: int) -> Layer:
        if self.extras.layers:
            return self.extras.layers[number]
        window = self.extras.windows[number] if self.extras.windows else self.window_size
        keys_from = self.extras.keys_from[number] if self.extras.keys_from else None
        attention = Attention(self.n_heads, self.kv_heads, self.d_head, window, keys_from)
        return Layer(attention, Dense(self.d_mlp) if self.d_mlp else None)

    def attention(self, number: int) -> Attention:
        """Of a layer that has it."""
        mixer = self.layer(number).mixer
        assert isinstance(mixer, Attention), f"layer {number} has no attention"
        return mixer

    @property
    def kv_heads(self) -> int:
        return self.n_key_value_heads or self.n_heads

    @property
    def outputs(self) -> int:
        return self.d_vocab_out or self.d_vocab

    @property
    def has_encoder(self) -> bool:
        return self.architecture == "encoder-decoder"

    @property
    def causal(self) -> bool:
        """Whether the stack that gives the output hides later tokens from earlier ones."""
        return self.attention_dir == "causal"

    @property
    def generates(self) -> bool:
        """Whether an answer can have several tokens, each following from those before."""
        return self.causal and self.architecture != "classifier"

    @property
    def pads_freely(self) -> bool:
        """Whether padding on the right is invisible without a mask, which TransformerLens does not always honour."""
        return self.causal and self.architecture == "decoder"


@dataclass(frozen=True)
class ExtendedConfig(Config):
    added: Extras = PLAIN

    @property
    def extras(self) -> Extras:
        return self.added

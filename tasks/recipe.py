"""How a model is trained. One dataclass is the Python API, the `--set` keys and the saved JSON."""

import math
from dataclasses import dataclass
from typing import Literal

from interp.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. Any field can be given to `train`, or to `--set`.

    Attributes:
        steps: How many updates are made, each on `batch_size` examples.
        pool: Training examples are drawn once, this many at most, and shuffled each epoch.
        optimizer: `"adamw"`, or `"muon"` on the blocks' matrices with AdamW on the rest.
        lr: The peak learning rate. `beta1` and `beta2` are AdamW's.
        clip: The largest norm of the gradient, or None.
        weight_decay: On the blocks' matrices, and on the rest unless `other_decay` is given.
        schedule: After `warmup` steps, the rate is `"constant"`, or falls to zero over the last `decay_fraction` of
            training, `"linear"` or `"cosine"`.
        dropout: On the embeddings, and on what each attention layer and MLP writes.
        label_smoothing: Of the loss.
        tied: Whether the embedding is also the unembedding.
        bucket: Whether each batch holds examples of similar length.
        embed_std: Of the initial embeddings. `init_std` is of the other matrices.
        eval_every: Steps between rows of the history. `checkpoint_every` is between kept checkpoints.
        biases: Whether biases are trained. If not, they stay at zero.
    """

    steps: int = 2000
    batch_size: int = 128
    pool: int = 100_000
    """Training examples are drawn once, this many at most, and then shuffled each epoch."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon takes the blocks' matrices and leaves the rest to AdamW."""
    lr: float = 3e-3
    weight_decay: float = 0.1
    """On the blocks' matrices."""
    other_decay: float | None = None
    """On embeddings, gains and biases; `weight_decay` unless given."""
    beta1: float = 0.9
    beta2: float = 0.98
    warmup: int = 50
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    decay_fraction: float = 0.5
    """The last part of training, over which the schedule takes the rate to zero."""
    clip: float | None = 1.0
    """The largest gradient norm."""
    dropout: float = 0.0
    """On the embeddings, and on what each attention layer and MLP writes."""
    label_smoothing: float = 0.0
    tied: bool = False
    """Whether the unembedding is the embedding's first rows, over the root of `d_model`."""
    bucket: bool = False
    """Whether each batch holds examples of like length."""
    embed_std: float = 1.0
    init_std: float | None = None
    """Of the initial matrices; one over the root of a matrix's inputs unless given."""
    eval_every: int = 100
    checkpoint_every: int | None = None
    """Steps between the checkpoints that are kept; a tenth of `steps` unless given, and 0 for none."""
    biases: bool = True
    """Whether biases are trained; if not, they stay at zero."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            positive = name in ("batch_size", "pool", "lr", "clip", "eval_every", "decay_fraction")
            if isinstance(value, int | float) and not (0 < value < math.inf or (value == 0 and not positive)):
                raise InputError(f"{name} must be {'above 0' if positive else '0 or more'}, not {value}")
        if max(self.beta1, self.beta2, self.dropout, self.label_smoothing) >= 1 or self.decay_fraction > 1:
            raise InputError("beta1, beta2, dropout and label_smoothing must be below 1, and decay_fraction at most 1")

    def rate(self, step: int) -> float:
        """The learning rate of the update that leads from `step` to `step + 1`."""
        left = min(1.0, (self.steps - step) / (self.decay_fraction * self.steps))
        decay = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1.0}[self.schedule]
        return self.lr * min(1.0, (step + 1) / max(self.warmup, 1)) * decay

    def keeps(self, step: int) -> bool:
        """Whether the weights after this many steps are kept as a checkpoint."""
        every = self.checkpoint_every
        if every is None:
            every = max(1, self.steps // 10)
        return every > 0 and step % every == 0 and step < self.steps

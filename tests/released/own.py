"""A user's own tasks, one for each architecture. The stored runs name this module, so it cannot move."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from interp import Config
from tasks import Recipe, Task

DIGITS = 6


def seeded(state, scale=1.0):
    """Tensors that depend on their names and shapes alone. NumPy promises that `RandomState` never changes."""

    def tensor(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        gain = len(shape) == 1 and name.endswith((".w", ".weight"))
        return torch.from_numpy(gain + noise * scale * (0.1 if len(shape) == 1 else 0.25)).float()

    return {name: tensor(name, tuple(value.shape)) for name, value in state.items()}


@dataclass(frozen=True)
class Reverse(Task):
    """Digits backwards: `3 5 1 4` gives `4 1 5 3`."""

    length: int = 4

    def tokens(self):
        return [*map(str, range(DIGITS)), "<start>"]

    def config(self):
        return Config(d_vocab=DIGITS + 1, n_ctx=10, d_model=12, n_layers=2, n_heads=2, d_head=4, d_mlp=8)

    def draw(self, count, rng):
        return rng.integers(DIGITS, size=(count, self.length))

    def solve(self, inputs):
        return inputs[:, ::-1].copy()

    def recipe(self):
        return Recipe(steps=6, batch_size=32, pool=1024, lr=1e-2, warmup=2, eval_every=3, checkpoint_every=0)

    def everything(self):
        yield np.indices([DIGITS] * self.length).reshape(self.length, -1).T.copy()

    def slices(self, inputs):
        return {"first": np.where(inputs[:, 0] % 2, "odd", "even")}

    def classes(self):
        return {"small": [0, 1]}

    def initialise(self, state, rng):
        return seeded(state)


@dataclass(frozen=True)
class ReverseSource(Reverse):
    """The same on an encoder-decoder."""

    def config(self):
        return replace(super().config(), architecture="encoder-decoder", n_encoder_layers=1, n_layers=1)


@dataclass(frozen=True)
class Rises(Reverse):
    """Whether the last digit is above the first: `3 5 1 4` gives `1`."""

    def config(self):
        return replace(super().config(), architecture="classifier", attention_dir="bidirectional", d_vocab_out=2)

    def solve(self, inputs):
        return (inputs[:, -1:] > inputs[:, :1]).astype(np.int64)


STORED_RUNS = {
    "decoder": (Reverse, {"steps": 42, "eval_every": 21, "checkpoint_every": 30}),
    "encoder-decoder": (ReverseSource, {"steps": 60, "eval_every": 30}),
    "classifier": (Rises, {"steps": 70, "eval_every": 35}),
}
"""Stopped early, so that accuracy can move both ways and no probability is saturated."""

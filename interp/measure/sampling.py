"""How the next token is chosen from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.edits.operations import finite_number
from interp.errors import InputError, option, whole_number

Logits = Float[Tensor, "row token"]


@dataclass(frozen=True)
class Sampling:
    """At a temperature of 0, the likeliest token is taken."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, 0)
        if finite_number("temperature", self.temperature) < 0:
            raise InputError(f"temperature cannot be negative, and is {self.temperature}")
        if self.top_k is not None:
            whole_number("top_k", self.top_k, 1)
        if not 0 < finite_number("top_p", self.top_p) <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.is_greedy and (self.top_k is not None or self.top_p < 1):
            raise InputError(f"top_k and top_p are for sampling; give {option('temperature', 1.0)} too")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def choose(self, logits: Logits, examples: Int[Tensor, " row"], step: int) -> Int[Tensor, " row"]:
        """A sample is the largest logit after Gumbel noise, which the seed, the example and the step alone decide.

        So it does not depend on the other rows, and an edit that barely moves the logits leaves it as it was.
        """
        if self.is_greedy:
            return logits.max(1).indices  # faster than argmax, and of tied tokens takes the first too
        scaled = (logits - logits.amax(1, keepdim=True)).double() / self.temperature
        noise = self._noise(examples.tolist(), step, logits.shape[1]).to(logits.device)
        return (self._truncated(scaled) + noise).argmax(1)

    def _noise(self, examples: Sequence[int], step: int, tokens: int) -> Logits:
        draws = [np.random.default_rng([self.seed, example, step]).standard_exponential(tokens) for example in examples]
        return -torch.from_numpy(np.stack(draws)).log()

    def _truncated(self, logits: Logits) -> Logits:
        if self.top_k is not None and self.top_k < logits.shape[1]:
            least = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < least, -torch.inf)
        if self.top_p < 1:
            ranked = logits.sort(1, descending=True).values
            last_kept = (ranked.softmax(1).cumsum(1)[:, :-1] < self.top_p).sum(1, keepdim=True)
            logits = logits.masked_fill(logits < ranked.gather(1, last_kept), -torch.inf)
        return logits


GREEDY = Sampling()

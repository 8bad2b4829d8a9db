"""Asking the model about a few of the user's examples, to see whether they were read as they were meant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batch import Batch
from interp.data.ids import padded
from interp.data.promptfile import Row
from interp.data.reading import Reading
from interp.errors import InputError
from interp.models.config import Config
from interp.models.hooks import scored_logits
from interp.models.model import Model
from interp.models.text import TokenizerCodec
from interp.models.tokens import PAD

Example = tuple[Row, Reading]

_ASKED_ROWS = 16
_ASKED_TOKENS = 1024
"""The most that the model is asked about, so that reading a file takes a moment whatever its size."""


@dataclass(frozen=True, eq=False)
class PromptScorer:
    model: Model
    config: Config
    codec: TokenizerCodec

    def answer_logprobs(self, readings: Sequence[Reading]) -> list[float]:
        """Of each reading's answer. Nothing, if the model cannot be asked about one of them."""
        logprobs = self.predictions(readings)
        if logprobs is None:
            return []
        answers = padded([reading.answer for reading in readings])
        picked = logprobs.gather(2, answers.clamp(min=0)[:, :, None])[:, :, 0]
        return torch.where(answers == PAD, 0, picked).sum(1).tolist()

    def predictions(self, readings: Sequence[Reading]) -> Float[Tensor, "reading answer token"] | None:
        """The log-probabilities at each token of the answers, from one pass."""
        prompts = padded([reading.clean for reading in readings])
        answers = padded([reading.answer for reading in readings])
        batch = replace(Batch.unanswered(prompts, self.codec, self.config), answers=answers)
        try:
            batch.check_fits(self.config)
            feed = batch.feed(self.config, self.model.device)
        except InputError:
            return None
        return scored_logits(self.model, feed, narrow=True).float().log_softmax(2).cpu()


def evenly_spaced(examples: Sequence[Example]) -> Sequence[Example]:
    """As many as the model is asked about, from all over the table."""
    return examples[:: math.ceil(len(examples) / _ASKED_ROWS)]


def first_few(examples: Sequence[Example]) -> list[Example]:
    """As many as the limits on rows and tokens allow."""
    chosen = []
    tokens = 0
    for row, reading in examples[:_ASKED_ROWS]:
        if tokens >= _ASKED_TOKENS:
            break
        chosen.append((row, reading))
        tokens += len(reading.clean) + len(reading.answer)
    return chosen

"""A metric at each token of the answer by itself, given the tokens before it."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data.batch import Batch
from interp.data.header import written
from interp.errors import InputError, option
from interp.measure.metrics import METRICS, PAIR_ACCURACY, Logits, Metric
from interp.models.tokens import PAD


def token_count(batch: Batch, metric: Metric, two_runs: bool) -> int:
    """How many tokens the longest scored answer has. A metric that only whole answers have is refused."""
    if metric not in METRICS.values() or (metric is PAIR_ACCURACY and two_runs):
        raise InputError(
            f"{metric.name} scores an answer as a whole, so it has no value for each token; use "
            f"{option('by_token')} with a metric such as {option('metric', 'logprob')}"
        )
    if batch.other_answers:
        raise InputError(
            f"{option('by_token')} needs one answer a row, and these have several; read the first alone, as in "
            f"{written({'answer': 'answer.0'})}"
        )
    batch.check_answered(option("by_token"))
    if two_runs and batch.wrong is not None:
        return max(batch.answers.shape[1], batch.wrong.shape[1])
    return batch.answers.shape[1]


def at_each_token(metric: Metric, logits: Logits, batch: Batch, clean: Logits) -> Float[Tensor, "row answer"]:
    """As if each token were the whole answer of an example of its own. Zero past the end of an answer."""

    def as_examples(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[:, None]

    answers = as_examples(batch.answers.clamp(min=0))
    singles = replace(batch, prompts=torch.zeros_like(answers), answers=answers, wrong=None, corrupt=None, source=None)
    values = metric.function(as_examples(logits), singles, as_examples(clean))
    return values.double().view(batch.answers.shape).masked_fill(batch.answers == PAD, 0)

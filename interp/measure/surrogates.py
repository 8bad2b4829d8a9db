"""What stands in for a metric that has no useful gradient, when edits are screened."""

import numpy as np
import torch

from interp.data.batch import Batch
from interp.measure.metrics import LOGIT_DIFF, PAIR_ACCURACY, Logits, Metric, Values, of_best
from interp.measure.reader import Reader
from interp.models.tokens import PAD


def _margin(logits: Logits, batch: Batch, clean: Logits) -> Values:
    """By how much the answer's token leads all others, at the token where that is least."""
    answers = batch.answers.to(logits.device)
    right = answers.clamp(min=0)[:, :, None]
    margins = logits.gather(2, right)[:, :, 0] - logits.scatter(2, right, -torch.inf).amax(2)
    return margins.masked_fill(answers == PAD, torch.inf).amin(1)


MARGIN = Metric("margin", _margin, of_several=of_best)


def with_gradient(metric: Metric) -> list[Metric]:
    """The metric and, if it counts right answers, the margin that is positive where an answer is right."""
    if not metric.is_share_right:
        return [metric]
    return [metric, LOGIT_DIFF if metric is PAIR_ACCURACY else MARGIN]


def random_projection(logits: Logits, reader: Reader) -> Values:
    """A random sum of the log-probabilities, each weighted by the root of its probability.

    To second order, KL is half the variance of the change in log-probability. That is half the expected square of the
    change in this sum, so one backward pass gives a noisy but unbiased estimate for every edit.
    """
    logprobs = logits.log_softmax(2)
    real = reader.answers != PAD
    signs = torch.zeros(logits.shape)
    for own, example, length in zip(signs, reader.feed.numbered().tolist(), real.sum(1).tolist(), strict=True):
        own[:length] = torch.from_numpy(np.random.default_rng(example).choice([-1, 1], (length, logits.shape[2])))
    return (logprobs * (logprobs.detach() / 2).exp() * signs.to(logits)).sum((1, 2))

"""Whether the model does the task at all. If it does not, there is little to explain."""

import math

import numpy as np
import torch
from torch import Tensor

from interp.data.batch import Batch
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, LOSS, PROB_DIFF, Metric
from interp.models.config import Config
from interp.models.tokens import lengths
from interp.report.words import number, percent

JUDGED = (ACCURACY, LOGIT_DIFF, LOGPROB, LOSS, PROB_DIFF)
"""The metrics for which chance is known."""

_NEAR = "The model is near chance on these examples ({}), so there is little to explain."
_REVERSED = (
    "The model prefers a wrong answer on these examples ({}). Check that the answers are the ones you mean, and not "
    "swapped; a positive effect still means support for the answer as given."
)


def chance_warnings(metric: Metric, values: Tensor, batch: Batch, config: Config) -> list[str]:
    mean, count = float(values.mean()), len(values)
    if metric is ACCURACY:
        commonest = float(torch.unique(batch.answers, dim=0, return_counts=True)[1].max()) / count
        blind = float(config.outputs) ** -batch.answers.shape[1]
        guess = max(commonest if count >= 20 and commonest < 0.9 else 0, blind)
        evidence = f"accuracy {percent(mean)}, where guessing gives {percent(guess)}"
        reversal = mean < blind - max(0.1, 3 * math.sqrt(blind * (1 - blind) / count))
        return [(_REVERSED if reversal else _NEAR).format(evidence)] if mean <= guess + 0.05 else []
    if metric in (LOGIT_DIFF, PROB_DIFF):
        ahead, error = float((values > 0).double().mean()), float(values.std(correction=0)) / math.sqrt(count)
        if mean < -min(3 * error, 2.0):
            return [_REVERSED.format(f"{metric.name} is {number(mean, 3)}, and positive in {percent(ahead)} of them")]
        return [_NEAR.format(f"it prefers the right answer in {percent(ahead)} of them")] if ahead <= 0.6 else []
    per_token = float(np.mean(values.numpy() if metric is LOSS else -values.numpy() / lengths(batch.answers).numpy()))
    uniform = math.log(config.outputs)
    evidence = f"loss {number(per_token, 3)} a token, where guessing gives {number(uniform, 3)}"
    return [(_REVERSED if per_token > uniform + 2 else _NEAR).format(evidence)] if per_token > 0.9 * uniform else []

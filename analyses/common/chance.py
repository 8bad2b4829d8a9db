"""Whether the model does the task at all."""

import math

import torch
from torch import Tensor

from interp.data.batch import Batch
from interp.data.repeats import example_numbers
from interp.measure.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, LOSS, PROB_DIFF, Metric
from interp.models.config import Config
from interp.models.tokens import lengths
from interp.report.words import number, percent
from interp.results import verdicts
from interp.results.effects import Effects

JUDGED = (ACCURACY, LOGIT_DIFF, LOGPROB, LOSS, PROB_DIFF)
"""The metrics for which chance is known."""

_FAR = 2.0
"""In nats. So far below chance, even one example is worth a look."""
_NEAR = "Unedited, the model is near chance on these examples ({}). Check that they suit it, and their answers."
_REVERSED = (
    "The model prefers a wrong answer on these examples ({}). Check that the answers are the ones you mean, and not "
    "swapped; a positive effect still means support for the answer as given."
)
_NOT_GIVEN = "Unedited, the model {}. A positive effect still means support for the answer as given."


def chance_warnings(metric: Metric, values: Tensor, batch: Batch, config: Config) -> list[str]:
    """They describe these examples. That the model prefers wrong answers, and is not merely guessing, is tested."""
    if not example_numbers(batch).any():
        return _of_one_example(metric, float(values[0]), batch, config)
    if metric is ACCURACY:
        return _of_accuracy(values, batch, config)
    if metric in (LOGIT_DIFF, PROB_DIFF):
        return _of_difference(metric, values, batch)
    losses = values if metric is LOSS else -values / lengths(batch.answers)
    loss = float(losses.mean())
    uniform = math.log(config.outputs)
    if loss <= 0.9 * uniform:
        return []
    evidence = f"loss {number(loss, 3)} a token, where guessing gives {number(uniform, 3)}"
    return [(_REVERSED if loss > uniform + _FAR else _NEAR).format(evidence)]


def _of_one_example(metric: Metric, value: float, batch: Batch, config: Config) -> list[str]:
    """One answer cannot be near chance. It can only be one that the model does not give."""
    if metric is ACCURACY:
        return [] if value else [_NOT_GIVEN.format("does not give this answer")]
    if metric in (LOGIT_DIFF, PROB_DIFF):
        return [_NOT_GIVEN.format(f"prefers a wrong answer ({metric.name} is {number(value, 3)})")] if value < 0 else []
    loss = value if metric is LOSS else -value / int(lengths(batch.answers)[0])
    uniform = math.log(config.outputs)
    if loss <= 0.9 * uniform:
        return []
    evidence = f"loss {number(loss, 3)} a token, where guessing gives {number(uniform, 3)}"
    return [_NOT_GIVEN.format(f"finds this answer unlikely ({evidence})")]


def _of_accuracy(right: Tensor, batch: Batch, config: Config) -> list[str]:
    commonest = float(torch.unique(batch.answers, dim=0, return_counts=True)[1].max()) / len(batch)
    blind = float(config.outputs) ** -batch.answers.shape[1]
    guess = max(commonest if len(batch) >= 20 and commonest < 0.9 else 0, blind)
    if (accuracy := float(right.mean())) > guess + 0.05:
        return []
    shown = verdicts.judge(Effects.of(right, numbers=example_numbers(batch), of_share=True))
    evidence = f"accuracy {percent(accuracy)}, where guessing gives {percent(guess)}"
    return [(_REVERSED if shown.below(blind - 0.1)[0] else _NEAR).format(evidence)]


def _of_difference(metric: Metric, values: Tensor, batch: Batch) -> list[str]:
    mean = float(values.mean())
    ahead = float((values > 0).double().mean())
    shown = verdicts.judge(Effects.of(values, numbers=example_numbers(batch)))
    if shown.below()[0] or mean < -_FAR:
        return [_REVERSED.format(f"{metric.name} is {number(mean, 3)}, and positive in {percent(ahead)} of them")]
    if shown.above()[0] or ahead > 0.6:
        return []
    return [_NEAR.format(f"it prefers the right answer in {percent(ahead)} of them")]

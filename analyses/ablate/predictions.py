"""What the model answers before and after an ablation, for a report. It takes at most a tenth of the call."""

import pandas as pd
import torch
from torch import Tensor

from analyses.common.ablation import Ablation
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import questions
from interp.measure.notes import FirstChoices
from interp.models.endings import end_tokens
from interp.models.tokens import lengths, unpadded
from interp.report.left_out import evidence

CUT_SHORT = "\u2026"
_SHOWN = 8
_SHARE = 0.1
_STEP_TOKENS = 32
"""A step of generation reads every weight, which takes as long as the arithmetic of this many tokens."""
_STEP_OVERHEAD = 1_200_000
"""Its calls to torch take as long again as the arithmetic of this many tokens, over the square of `d_model`."""


def first_choices(evaluator: Evaluator) -> FirstChoices | None:
    """For the sweep to fill, unless the examples are so many that the few which are shown can be run again."""
    return FirstChoices(evaluator.config.d_model) if _SHARE * len(evaluator.batch) < 2 * _SHOWN else None


@evidence("the predictions before and after ablation", pd.DataFrame())
def predictions(
    evaluator: Evaluator, ablation: Ablation, noted: FirstChoices | None, before: Tensor, after: Tensor, trials: int
) -> pd.DataFrame:
    """On examples spread evenly from the most harmed to the least. `before` and `after` are the metric on each."""
    if evaluator.metric.generated:  # the result has every text already
        return pd.DataFrame()
    order = (evaluator.metric.sign * (after - before)).argsort(stable=True)
    rows = order[torch.linspace(0, len(order) - 1, min(_SHOWN, len(order))).round().long()]
    batch = evaluator.batch[rows]
    parts = ablation.edit.components

    def texts(tokens: Tensor) -> list[str]:
        return [batch.codec.decode(unpadded(row)) for row in tokens]

    if batch.answers.shape[1] > 1 and _can_generate(evaluator, ablation, trials):
        written = [texts(ablation.outputs(ablated, rows)) for ablated in ((), parts)]
    else:
        written = [_as_far_as_known(evaluator, rows, choices) for choices in _choices(ablation, noted, rows)]
    name = evaluator.metric.name
    return pd.DataFrame(
        {
            "row": evaluator.batch.described.row_numbers[rows],
            "input": questions(batch),
            "answer": texts(batch.answers),
            "before": written[0],
            "after": written[1],
            f"{name} before": before[rows],
            f"{name} after": after[rows],
        }
    )


def _can_generate(evaluator: Evaluator, ablation: Ablation, trials: int) -> bool:
    """By a count of tokens, and not by the clock, so that one call always gives one report."""
    batch = evaluator.batch
    sizes = (lengths(batch.inputs) + lengths(batch.answers)).float()
    replays = trials / 2 if ablation.edit.positions is None else 0
    step = _STEP_TOKENS + _STEP_OVERHEAD / evaluator.config.d_model**2
    generating = 2 * (_SHOWN * float(sizes.mean()) + batch.answers.shape[1] * step)
    return generating <= _SHARE * float(sizes.sum()) * (1 + replays)


def _choices(ablation: Ablation, noted: FirstChoices | None, rows: Tensor) -> list[Tensor]:
    """Unedited, and then ablated."""
    found = [] if noted is None else [noted.of(trial, rows) for trial in ([], [ablation.edit])]
    known = [choices for choices in found if choices is not None]
    return known if len(known) == 2 else ablation.first_choices(rows)


def _as_far_as_known(evaluator: Evaluator, rows: Tensor, choices: Tensor) -> list[str]:
    """Given the answer's own tokens, the likeliest ones are what the model generates, until one of them differs."""
    batch = evaluator.batch
    ends = end_tokens(evaluator.backend.model, batch.codec)
    found = []
    for answer, own in zip(map(unpadded, batch.answers[rows]), choices.tolist(), strict=True):
        last = next((at for at, token in enumerate(answer) if own[at] != token or token in ends), len(answer) - 1)
        goes_on = last < len(answer) - 1 and own[last] not in ends
        found.append(batch.codec.decode(own[: last + 1]) + (CUT_SHORT if goes_on else ""))
    return found

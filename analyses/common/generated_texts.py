"""What `measure`, `ablate` and `knockout` share to take a `Generated` metric."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import pandas as pd
import torch

from analyses.common.commands import Unused
from analyses.common.evaluator import Evaluator
from interp.errors import InputError, option
from interp.flags import Flag, at_least
from interp.measure.candidates import Candidates, Trials
from interp.measure.generated import OF_TEXTS, Generated
from interp.measure.metrics import MetricSpec
from interp.measure.notes import Notes
from interp.measure.screening import Screened, screened_sweep
from interp.measure.text_sweep import Texts, text_sweep
from interp.report.scores import Scores
from interp.report.texts import TEXTS
from interp.results.effects import KEYS

MaxTokens = Annotated[
    int, Flag("For --metric contains_answer: the most tokens to write.", metavar="N", type=at_least(1))
]


def swept(
    evaluator: Evaluator,
    candidates: Candidates,
    screen: int | None,
    by_token: bool,
    title: str,
    notes: Notes | None = None,
) -> Screened:
    """A sweep of logits or of texts, as the metric needs."""
    backend, batch, metric = evaluator.backend, evaluator.batch, evaluator.metric
    if metric.generated is None:
        return screened_sweep(
            backend, batch, candidates, metric, screen, by_token=by_token, title=title, _notes=notes or Notes()
        )
    if by_token:
        raise InputError(f"{metric.name} judges a text as a whole; leave out {option('by_token')}")
    if screen is not None or not isinstance(candidates, Trials):
        raise InputError(
            f"{metric.name} has no gradient to screen by; screen with {option('metric', 'logprob')}, and then measure "
            "the top components by name"
        )
    texts = text_sweep(backend, batch, candidates.covering, metric.generated, evaluator.seed, title)
    no_corrupt_run = torch.zeros_like(texts.clean_values)
    return Screened(texts.clean_values, no_corrupt_run, texts.edited_values, range(len(candidates)), texts=texts)


def with_texts(scores: Scores, evaluator: Evaluator, screened: Screened) -> Scores:
    """The result with every text, if any were generated."""
    metric, texts = evaluator.metric.generated, screened.texts
    if metric is None or texts is None:
        return scores
    unedited = pd.DataFrame({"example": range(len(texts.clean)), "unedited_text": texts.clean})
    table = scores.effects.rows.filter(KEYS).merge(unedited, how="cross")
    table["edited_text"] = [text for trial in texts.edited for text in trial]
    table["unedited"] = texts.clean_values.repeat(len(texts.edited)).numpy()
    table["edited"] = texts.edited_values.flatten().numpy()
    settings = {"max_tokens": metric.max_tokens, "temperature": float(metric.temperature)}
    return replace(
        scores,
        summary={**scores.summary, **settings, "texts_cut_off": texts.cut_off},
        warnings=[*_warnings(metric, texts), *scores.warnings],
        tables={**scores.tables, TEXTS: table},
    )


def _warnings(metric: Generated, texts: Texts) -> list[str]:
    if texts.clean_values.any() or texts.edited_values.any():
        return []
    warning = f"{metric.name} is 0 for every text, edited or not. Check it against the texts"
    if not texts.cut_off:
        return [f"{warning}."]
    return [
        f"{warning}: {texts.cut_off:,} of the {len(texts.clean):,} unedited ones were cut off, and "
        f"{option('max_tokens', 'N')} lets them go on."
    ]


def metric_of_command(given: Namespace, max_tokens: int) -> MetricSpec:
    return Generated(given.metric, max_tokens) if given.metric in OF_TEXTS else given.metric


def unused_flags(given: Namespace, *unused_with_texts: str) -> Iterator[Unused]:
    if given.metric in OF_TEXTS:
        yield Unused(["by_token", *unused_with_texts], f"with --metric {given.metric}, which judges whole texts")
    else:
        yield Unused(["max_tokens"], "without --metric contains_answer")

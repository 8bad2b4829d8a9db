"""Many edits in, one generated text and its value for each edit and example out.

A journal keeps the tokens that were written, and never the values. So the user's function is always called afresh.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.measure.chunked import fill_table
from interp.measure.generated import Generated
from interp.measure.generation import Generation
from interp.measure.metrics import ACCURACY
from interp.measure.sampling import Sampling
from interp.measure.sweep import Trial, sweep
from interp.models.tokens import PAD, trimmed

_FEW_TRIALS = 2
"""So few edits are usually meant to change the texts, and it does not pay to look for those that they leave alone."""
_TEXTS_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Texts:
    clean: Sequence[str]
    edited: Sequence[Sequence[str]]
    """By trial and example."""
    clean_values: Float[Tensor, " example"]
    edited_values: Float[Tensor, "trial example"]
    cut_off: int
    """How many unedited texts stopped at the limit, and not at an end token."""


def text_sweep(
    backend: Backend, batch: Batch, trials: Sequence[Trial], metric: Generated, seed: int, title: str | None = None
) -> Texts:
    """Generate for `batch` unedited, and under each trial alone."""
    job = Generation.of(backend, batch, metric.max_tokens, sampling=Sampling(metric.temperature, seed=seed))
    rows = batch.to_frame().to_dict("records")

    @cache
    def value(example: int, text: str) -> float:
        try:
            return metric.value(text, rows[example])
        except Exception as error:
            error.add_note(f"{metric.name} was given row {int(batch.described.row_numbers[example])} and {text!r}")
            raise

    def values(texts: Sequence[str]) -> Tensor:
        return torch.tensor([value(example, text) for example, text in enumerate(texts)], dtype=torch.float64)

    nothing = torch.full((len(batch), job.longest), PAD)
    every = torch.ones(1, len(batch), dtype=torch.bool)
    (unedited,) = _written(backend, job, [[]], nothing, every, title and "Generating")
    clean_texts = job.texts(unedited)
    clean = values(clean_texts)  # before the long work, which a mistake in the function would waste

    changed = _may_change(backend, job, trials, unedited, title)
    edited_texts = [job.texts(tokens) for tokens in _written(backend, job, trials, unedited, changed, title)]
    edited = torch.stack([values(texts) for texts in edited_texts])
    has_ended = torch.isin(unedited, unedited.new_tensor(job.ends)).any(1)
    return Texts(clean_texts, edited_texts, clean, edited, cut_off=int((~has_ended).sum()))


def _may_change(
    backend: Backend, job: Generation, trials: Sequence[Trial], unedited: Tensor, title: str | None
) -> Bool[Tensor, "trial example"]:
    """A greedy text stays as it is if, under the edit, each of its tokens is still the first choice.

    That takes one replay of a cached run, in place of a pass for each token.
    """
    if not job.sampling.is_greedy or len(trials) <= _FEW_TRIALS:
        return torch.ones(len(trials), len(unedited), dtype=torch.bool)
    forced = replace(job.batch, answers=trimmed(unedited), other_answers=())
    return sweep(backend, forced, trials, [ACCURACY], title=title and "Finding the texts that change").edited[0] == 0


def _written(
    backend: Backend,
    job: Generation,
    trials: Sequence[Trial],
    unedited: Int[Tensor, "example token"],
    changed: Bool[Tensor, "trial example"],
    title: str | None,
) -> Int[Tensor, "trial example token"]:
    """Only the `changed` texts are generated. The others are the `unedited` ones."""
    chunks = job.chunks(backend, torch.arange(len(unedited)), trials)
    shape = (job.longest, len(trials), len(unedited))
    table = fill_table(backend, partial(_write_rows, job, trials, unedited, changed), chunks, shape, title)
    return table.long().permute(1, 2, 0)


def _write_rows(
    job: Generation,
    trials: Sequence[Trial],
    unedited: Tensor,
    changed: Tensor,
    backend: Backend,
    rows: Tensor,
    wanted: Sequence[int],
) -> Iterator[tuple[int, Tensor]]:
    """A step costs nearly as much for a few texts as for many, so several trials' texts are generated together."""
    for group in _groups(wanted, changed[:, rows].sum(1).tolist()):
        together = [trials[number] for number in group]
        found = unedited[rows].repeat(len(group), 1, 1)
        trial, row = changed[group][:, rows].nonzero().T
        for part in job.chunks(backend, rows[row], together):
            found[trial[part], row[part]] = job.written(backend, rows[row[part]], together, trial[part])
        yield from zip(group, found.mT.to(backend.device), strict=True)


def _groups(wanted: Sequence[int], texts: Sequence[int]) -> Iterator[list[int]]:
    """Trials in turn, as many as have `_TEXTS_AT_ONCE` texts to write between them, or one that has more."""
    group: list[int] = []
    count = 0
    for number in wanted:
        if group and count + texts[number] > _TEXTS_AT_ONCE:
            yield group
            group = []
            count = 0
        group.append(number)
        count += texts[number]
    if group:
        yield group

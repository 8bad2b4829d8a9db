"""What adding a direction does: to the metric, to unrelated prompts, and to the text that the model writes."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.evidence import questions
from interp.data.batch import Batch
from interp.data.ids import padded
from interp.data.labels import Labels
from interp.data.repeats import example_numbers
from interp.edits.operations import Add
from interp.edits.positions import present
from interp.measure.generation import generate
from interp.measure.metrics import KL
from interp.measure.places import Place
from interp.measure.sweep import Trial, sweep
from interp.models.text import TokenizerCodec
from interp.models.tokens import lengths, unpadded
from interp.report.left_out import evidence
from interp.results.intervals import Means

STRENGTHS = (-4.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 4.0)
"""Multiples of the mean difference between a pair's two prompts."""
BOTH_WAYS = 0.2
"""With this share of the pairs going against the direction, they count as going both ways."""
_WRITTEN_AT = (0.0, 1.0, 2.0, 4.0)
"""The strengths at which the model writes."""
_WRITTEN_BOTH_WAYS = (-2.0, -1.0, 0.0, 1.0, 2.0)
_PROMPTS = 4
_TOKENS = 12
_REPLY = 24
_UNRELATED = (
    "The recipe calls for two cups of flour and a pinch of",
    "Heavy rain is expected across the region on",
    "To install the package, open a terminal and",
    "The committee will publish its report at the end of",
    "Water boils at a lower temperature when",
    "She put down the phone and looked out of the",
    "Shares in the company fell sharply after",
    "The old bridge was rebuilt in stone during the",
    "If the battery light stays on, you should",
    "Most birds that nest on these cliffs feed on",
    "The second half of the match began with",
    "In this chapter we show that every such function is",
    "Tickets for the evening concert can be bought",
    "The patient was advised to rest and",
    "A good night's sleep depends on",
    "Thank you for your letter, which arrived",
)


@evidence("the effects of steering", {})
def steering_tables(
    evaluator: Evaluator,
    place: Place,
    vector: Float[Tensor, " feature"],
    sides: Float[Tensor, " example"],
    reference: Batch | None,
) -> dict[str, pd.DataFrame]:
    """`sides` is -1 for a pair whose clean prompt lies against the vector from its corrupt one."""
    against = sides < 0
    if against.double().mean() < BOTH_WAYS:
        against = torch.zeros_like(against)
    tables = {
        "strengths": _strengths(evaluator, place, vector, against),
        "generations": _generations(evaluator, place, vector, against),
    }
    return tables | _cost_table(evaluator, place, vector, reference)


@evidence("the effects of steering", {})
def addition_tables(
    scoring: Evaluator,
    prompts: Batch,
    place: Place,
    vectors: Mapping[str, Float[Tensor, " feature"]],
    classes: Labels | None,
    reference: Batch | None,
) -> dict[str, pd.DataFrame]:
    """The same tables where there are no corrupt prompts. The `vectors` are the one `found` and its control."""
    tables = {
        "strengths": _changes(scoring, place, vectors, classes),
        "generations": _replies(scoring, prompts, place, vectors["found"], classes),
    }
    return tables | _cost_table(scoring, place, vectors["found"], reference)


def _changes(evaluator: Evaluator, place: Place, vectors: Mapping[str, Tensor], classes: Labels | None) -> pd.DataFrame:
    batch = evaluator.batch
    trials = [_added(place, vector, strength) for vector in vectors.values() for strength in STRENGTHS]
    measured = sweep(evaluator.backend, batch, trials, [evaluator.metric], title="Trying strengths")
    curves = []
    for name, changes in zip(vectors, (measured.edited[0] - measured.clean).chunk(len(vectors)), strict=True):
        if classes is None:
            curves.append(_curve("change", changes, batch).assign(direction=name))
            continue
        for number, text in enumerate(classes.classes):
            rows = torch.from_numpy(classes.numbers == number)
            curves.append(_curve("change", changes[:, rows], batch[rows]).assign(direction=name, **{"class": text}))
    return pd.concat(curves, ignore_index=True)


def _replies(evaluator: Evaluator, batch: Batch, place: Place, vector: Tensor, classes: Labels | None) -> pd.DataFrame:
    """To the first few prompts, taken from each class in turn."""
    numbers = pd.Series(np.zeros(len(batch)) if classes is None else classes.numbers)
    batch = batch[numbers.groupby(numbers).cumcount().to_numpy().argsort(kind="stable")[:_PROMPTS]]
    strengths = torch.tensor(_WRITTEN_BOTH_WAYS).repeat(len(batch))
    batch = batch[torch.arange(len(batch)).repeat_interleave(len(_WRITTEN_BOTH_WAYS))]
    codec = batch.codec
    limit = _REPLY if isinstance(codec, TokenizerCodec) else lengths(batch.answers).clamp(min=1)
    written = generate(evaluator.backend, batch, limit, place.trial(Add(strengths[:, None] * vector)))
    outputs = [codec.decode(unpadded(tokens)) for tokens in written]
    return pd.DataFrame({"prompt": batch.to_frame().clean, "strength": strengths.tolist(), "output": outputs})


def _cost_table(evaluator: Evaluator, place: Place, vector: Tensor, reference: Batch | None) -> dict[str, pd.DataFrame]:
    unrelated = _built_in(evaluator) if reference is None else reference
    return {} if unrelated is None else {"cost": _cost(evaluator, place, vector, unrelated)}


def _added(place: Place, vector: Tensor, strength: float) -> Trial:
    return place.trial(Add(strength * vector)) if strength else []


def _curve(name: str, values: Float[Tensor, "strength example"], batch: Batch) -> pd.DataFrame:
    low, high = Means.of(values.numpy(), example_numbers(batch)).bounds()
    columns = {name: values.mean(1).numpy(), "low": low, "high": high, "examples": len(batch)}
    return pd.DataFrame({"strength": STRENGTHS, **columns})


def _strengths(evaluator: Evaluator, place: Place, vector: Tensor, against: Tensor) -> pd.DataFrame:
    batch = evaluator.batch
    trials = [_added(place, vector, strength) for strength in STRENGTHS]
    measured = sweep(evaluator.backend, batch, trials, [evaluator.metric], corrupt=batch.corrupted(), edit_corrupt=True)
    values = measured.edited[0]
    groups = {"along the direction": ~against, "against it": against} if against.any() else {"all": ~against}
    curves = [
        _curve("value", values[:, rows], batch[rows]).assign(pairs=name) for name, rows in groups.items() if rows.any()
    ]
    return pd.concat(curves, ignore_index=True)


def _cost(evaluator: Evaluator, place: Place, vector: Tensor, unrelated: Batch) -> pd.DataFrame:
    """A name, or a place that some of these prompts lack, gives way to their last token."""
    feed = unrelated.feed(evaluator.config)
    index = place.position
    if isinstance(index, str) or not present(feed, [place.component.site.on_source], (index,)).all():
        place = Place(place.component, -1)
    trials = [_added(place, vector, strength) for strength in STRENGTHS]
    return _curve("kl", sweep(evaluator.backend, unrelated, trials, [KL]).edited[0], unrelated)


def _built_in(evaluator: Evaluator) -> Batch | None:
    codec = evaluator.batch.codec
    config = evaluator.config
    if not isinstance(codec, TokenizerCodec) or not config.generates:
        return None
    return Batch.unanswered(padded([codec.encode(text)[: config.n_ctx] for text in _UNRELATED]), codec, config)


def _generations(evaluator: Evaluator, place: Place, vector: Tensor, against: Tensor) -> pd.DataFrame:
    """Each corrupt prompt is steered towards its clean one."""
    each_way = _PROMPTS // 2 if against.any() else _PROMPTS
    rows = []
    for sign, chosen in ((1, ~against), (-1, against)):
        numbers = chosen.nonzero()[:each_way, 0]
        if len(numbers):
            rows += _steered_texts(evaluator, evaluator.batch.corrupted()[numbers], place, vector, sign)
    return pd.DataFrame(rows, columns=["corrupt prompt", "clean answer", "strength", "output"])


def _steered_texts(
    evaluator: Evaluator, batch: Batch, place: Place, vector: Tensor, sign: int
) -> list[tuple[str, str, float, str]]:
    codec = evaluator.batch.codec
    limit = _TOKENS if isinstance(codec, TokenizerCodec) else lengths(batch.answers)
    strengths = [sign * strength + 0.0 for strength in _WRITTEN_AT]  # adding 0.0 makes -0.0 plain zero
    written = [generate(evaluator.backend, batch, limit, _added(place, vector, strength)) for strength in strengths]
    rows = []
    for prompt, answer, *texts in zip(questions(batch), batch.answers, *written, strict=True):
        for strength, text in zip(strengths, texts, strict=True):
            rows.append((prompt, codec.decode(unpadded(answer)), strength, codec.decode(unpadded(text))))
    return rows

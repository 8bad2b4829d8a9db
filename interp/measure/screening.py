"""A sweep that screens every edit in bfloat16, and measures the largest exactly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.errors import whole_number
from interp.measure.metrics import Metric
from interp.measure.sweep import Measured, Trial, sweep


def screened_sweep(
    backend: Backend,
    batch: Batch,
    edits: Sequence[Trial],
    metrics: Sequence[Metric],
    exact: int | None,
    **options: Any,
) -> Measured:
    """The `exact` edits that seem to move the first metric most are run again in full precision; None means all.

    The others keep their bfloat16 change from the bfloat16 baseline, so that its own error cancels.
    """
    if exact is not None:
        exact = whole_number("screen, the number of top effects to measure exactly,", exact, 1)
    if exact is None or exact >= len(edits):
        return sweep(backend, batch, edits, metrics, **options)
    base = "corrupt" if options.get("edit_corrupt") else "clean"
    screened = sweep(backend.in_bfloat16(), batch, edits, metrics, **options)
    changes = screened.edited - getattr(screened, base)[:, None]
    order = changes[0].mean(1).abs().argsort(descending=True, stable=True).tolist()
    precise = sweep(backend, batch, [edits[index] for index in order[:exact]], metrics, **options)
    edited = getattr(precise, base)[:, None] + changes
    edited[:, order[:exact]] = precise.edited
    return replace(precise, edited=edited, screened=order[exact:])

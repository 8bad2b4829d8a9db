"""A sweep that screens every edit in bfloat16, and measures the largest exactly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from interp.data import Batch
from interp.errors import whole_number
from interp.executor import Executor
from interp.metrics import Metric
from interp.sweep import Measured, Trial, sweep


def screened_sweep(
    executor: Executor,
    batch: Batch,
    edits: Sequence[Trial],
    metrics: Sequence[Metric],
    exact: int | None,
    **options: Any,
) -> Measured:
    """The `exact` edits that seem to move the first metric most are run again in full precision; None means all.

    The others keep their rough change from the rough baseline, so that its own error cancels.
    """
    if exact is not None:
        exact = whole_number("screen, the number of top effects to measure exactly,", exact, 1)
    if exact is None or exact >= len(edits):
        return sweep(executor, batch, edits, metrics, **options)
    base = "corrupt" if options.get("edit_corrupt") else "clean"
    rough = sweep(executor.rough(), batch, edits, metrics, **options)
    changes = rough.edited - getattr(rough, base)[:, None]
    order = changes[0].mean(1).abs().argsort(descending=True, stable=True).tolist()
    precise = sweep(executor, batch, [edits[index] for index in order[:exact]], metrics, **options)
    edited = getattr(precise, base)[:, None] + changes
    edited[:, order[:exact]] = precise.edited
    return replace(precise, edited=edited, screened=order[exact:])

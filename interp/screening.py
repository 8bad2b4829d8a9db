"""A sweep that screens every edit in bfloat16, and measures the largest exactly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from interp.data import Batch
from interp.edits import Edit
from interp.errors import InputError
from interp.executor import Executor
from interp.metrics import Metric
from interp.sweep import Measured, sweep


def screened_sweep(
    executor: Executor,
    batch: Batch,
    edits: Sequence[Edit],
    metrics: Sequence[Metric],
    exact: int | None,
    **options: Any,
) -> Measured:
    """The `exact` edits that seem to move the first metric most are run again in full precision; None means all.

    The others keep their rough change from the rough baseline, so that its own error cancels.
    """
    if exact is not None and exact < 1:
        raise InputError(f"screen is how many of the top effects to measure exactly: at least 1, not {exact}")
    if exact is None or exact >= len(edits):
        return sweep(executor, batch, edits, metrics, **options)
    base = "other" if options.get("into_other") else "clean"
    rough = sweep(executor.rough(), batch, edits, metrics, **options)
    changes = rough.edited - getattr(rough, base)[:, None]
    order = changes[0].mean(1).abs().argsort(descending=True, stable=True).tolist()
    precise = sweep(executor, batch, [edits[index] for index in order[:exact]], metrics, **options)
    edited = getattr(precise, base)[:, None] + changes
    edited[:, order[:exact]] = precise.edited
    return replace(precise, edited=edited, rough=order[exact:])

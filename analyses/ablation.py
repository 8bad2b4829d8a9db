"""What replaces an ablated activation, and how large the damage counts as."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from analyses.setting import Setting
from interp.data import Batch, lengths
from interp.edits import Activations, Edit, Means, Other, writes
from interp.errors import InputError, require_choice
from interp.executor import Executor
from interp.generation import generate
from interp.means import measure_means
from interp.metrics import KL, LOGPROB, LOSS, Metric
from interp.screening import screened_sweep
from interp.sites import Component
from interp.sweep import Measured

Method = Literal["mean", "zero", "resample"]
Positions = int | Sequence[int] | None

CRITICAL, REDUNDANT = 0.30, 0.01


@dataclass(frozen=True, eq=False)
class Ablation:
    """One way of ablating, made ready for some examples."""

    executor: Executor
    batch: Batch
    source: Literal["zero", "other"] | Means
    positions: tuple[int, ...] | None
    other: Batch | None

    @classmethod
    def prepare(
        cls,
        setting: Setting,
        parts: Iterable[Component],
        method: Method,
        positions: tuple[int, ...] | None = None,
        reference: Batch | None = None,
    ) -> "Ablation":
        require_choice("method", method, get_args(Method))
        executor, batch = setting.executor, setting.batch
        if reference is not None:
            if method != "mean":
                raise InputError(f"reference data is for mean ablation, not for {method}")
            reference.check_fits(setting.config)
        if method == "mean":
            means = measure_means(
                executor, batch if reference is None else reference, {part.site for part in parts}, batch
            )
            return cls(executor, batch, means, positions, None)
        if method == "zero":
            return cls(executor, batch, "zero", positions, None)
        other = batch[donors(batch, setting.seed)] if batch.corrupt is None else batch.corrupted()
        return cls(executor, batch, "other", positions, other)

    @property
    def method(self) -> Method:
        return "mean" if isinstance(self.source, Means) else "zero" if self.source == "zero" else "resample"

    def replaced(self, parts: Iterable[Component], rows: Tensor, activations: Activations) -> Activations:
        """What would stand in place of some rows' activations."""
        edit, feed, other = self.edit(parts), self.executor.feed(self.batch[rows]), None
        if self.other is not None:
            lender = self.executor.feed(self.other[rows])
            lent = self.executor.activations(lender, {part.site for part in edit.components})
            other = Other(feed, lender, lent, self.executor.config.causal)
        return {write.site: write.applied(activations[write.site]) for write in writes(edit, feed, other)}

    def edit(self, parts: Iterable[Component]) -> Edit:
        return Edit(tuple(parts), self.source, self.positions)

    def measure(
        self,
        groups: Iterable[Iterable[Component]],
        metrics: Sequence[Metric],
        *,
        removed: Sequence[Component] = (),
        title: str | None = None,
        screen: int | None = None,
    ) -> Measured:
        """Each group ablated in turn, on top of what is `removed` already."""
        edits, standing = [self.edit(group) for group in groups], self.edit(removed) if removed else None
        return screened_sweep(
            self.executor, self.batch, edits, metrics, screen, other=self.other, standing=standing, title=title
        )

    def outputs(self, parts: Sequence[Component], rows: Tensor | slice = slice(None)) -> Tensor:
        """What the model generates, running free, with these ablated."""
        batch = self.batch[rows]
        lenders = self.other[rows] if self.other is not None and batch.corrupt is None else None
        edit = self.edit(parts) if parts else None
        return generate(self.executor, batch, lengths(batch.answers), edit=edit, donors=lenders)


def as_positions(positions: Positions) -> tuple[int, ...] | None:
    return None if positions is None else tuple(int(position) for position in np.atleast_1d(positions))


def donors(batch: Batch, seed: int) -> Tensor:
    """For each example another: a random one of its length, or failing that the nearest in length."""
    if len(batch) < 2:
        raise InputError("resample ablation needs a corrupt prompt or at least two examples")
    sizes, rng = lengths(batch.inputs), np.random.default_rng(seed)
    chosen = torch.empty_like(sizes)
    for size in sizes.unique():
        rows = torch.from_numpy(rng.permutation((sizes == size).nonzero()[:, 0].numpy()))
        chosen[rows] = (
            rows.roll(1) if len(rows) > 1 else (sizes - size).abs().masked_fill(sizes == size, 2**62).argmin()
        )
    return chosen


def damage(metric: Metric, baseline: float, effects: ArrayLike) -> NDArray[np.float64]:
    """Effects as the share of performance lost: of the baseline or, for a metric in nats, of the probability."""
    harm = metric.sign * np.asarray(effects, dtype=float)
    if metric in (LOGPROB, LOSS, KL):
        return -np.expm1(-np.maximum(harm, -50))
    return (harm / max(abs(baseline), 1e-12)).round(12)  # so that a drop of exactly 1% is always on one side


def classify(shares: NDArray[np.float64]) -> NDArray[np.str_]:
    return np.select([shares > CRITICAL, np.abs(shares) < REDUNDANT], ["critical", "redundant"], "moderate")

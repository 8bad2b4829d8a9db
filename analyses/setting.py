"""What every analysis starts from and ends with: an executor, a metric, intervals, warnings, and a summary."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp import intervals
from interp.config import Config
from interp.data import Batch, lengths, unpadded
from interp.errors import InputError
from interp.executor import Choice, Executor, choose_executor
from interp.lens import Model
from interp.metrics import ACCURACY, LOGIT_DIFF, LOGPROB, LOSS, PROB_DIFF, Metric, MetricSpec, choose_metric
from interp.patterns import PAGE_WEIGHTS, example_name, leading_panels
from interp.report.views import Profile, Table
from interp.report.words import number, percent
from interp.scores import by_size
from interp.sites import Component, Kind, Names, components, is_head, parse
from interp.sweep import Measured, sweep


@dataclass(frozen=True, eq=False)
class Setting:
    executor: Executor
    batch: Batch
    metric: Metric
    seed: int
    started: float

    @classmethod
    def of(cls, model: Model, data: Batch, metric: MetricSpec, executor: Choice, seed: int) -> "Setting":
        started = time.perf_counter()
        return cls(choose_executor(model, data, executor), data, choose_metric(metric, data), seed, started)

    @property
    def config(self) -> Config:
        return self.executor.config

    def held_out(self, validation: Batch | None) -> tuple["Setting", Batch]:
        """A setting to measure in, and examples to choose with: `validation`, or else a random half of these."""
        measuring = self.batch
        if validation is None:
            validation, measuring = self.batch.halves(self.seed)
        validation.check_fits(self.config)
        return replace(self, batch=measuring), validation

    def select(self, names: Names | None, *kinds: Kind) -> list[Component]:
        """The named components, which must be of these kinds, or all that are."""
        if names is None:
            return [part for kind in kinds for part in components(self.config, kind)]
        chosen = parse(names, self.config)
        for part in chosen:
            if part.site.kind not in kinds:
                examples = [str(found[0]) for kind in kinds if (found := components(self.config, kind))]
                raise InputError(f"{part} cannot be used here; name components like {', '.join(examples)}")
        return list(chosen)

    def reaching(self, parts: Sequence[Component], positions: Sequence[int] | None, *, named: bool) -> list[Component]:
        """Those with a token at one of the positions. An edit that could do nothing is an error if it was asked for."""
        if positions is None:
            return list(parts)
        batch = self.batch
        spans = {True: (batch.inputs.shape[1],) * 2}
        spans[False] = batch.prompts.shape[1], int((lengths(batch.prompts) + lengths(batch.answers)).max()) - 1
        valid = {side: {p for p in positions if -back <= p < ahead} for side, (back, ahead) in spans.items()}
        sides = {part.site.on_source for part in parts}
        if not positions or (unused := set(positions).difference(*(valid[side] for side in sides))):
            back, ahead = (max(spans[side][end] for side in sides) for end in (0, 1))
            raise InputError(
                f"no example has position {min(unused) if positions else None}; choose from {-back} to {ahead - 1}"
            )
        if named and (dead := [part for part in parts if not valid[part.site.on_source]]):
            raise InputError(f"{dead[0]} has no token at any of the positions {', '.join(map(str, positions))}")
        return [part for part in parts if valid[part.site.on_source]]

    def effects(self, names: Sequence[str], values: Tensor, *, drops_in_accuracy: bool = False) -> pd.DataFrame:
        """The mean of each row of `values[component, example]`, with its interval."""
        array = values.double().numpy()
        low, high = (
            intervals.accuracy_drop_interval(array) if drops_in_accuracy else intervals.mean_interval(array, self.seed)
        )
        return pd.DataFrame({"component": names, "effect": array.mean(1), "low": low, "high": high})

    def check_gap(self, clean: Tensor, corrupt: Tensor) -> list[str]:
        """A gap between clean and corrupt prompts that is nearly nothing is an error; one in doubt, a warning."""
        gaps, (on_clean, on_corrupt) = (clean - corrupt).numpy(), (number(float(x.mean())) for x in (clean, corrupt))
        both = f"{self.metric.name} is {on_clean} on clean prompts and {on_corrupt} on corrupt ones"
        if abs(gaps.mean()) <= max(1e-4, 1e-3 * np.abs(gaps).mean()):
            raise InputError(f"{both}; with a gap so near zero, patching has nothing to measure against")
        (least,), (most,) = intervals.mean_interval(gaps[None], self.seed)
        doubt = f"{both}, a gap whose 95% interval includes zero, so shares of it are unreliable."
        return [doubt] if least <= 0 <= most else []

    def shares(self, moved: Tensor, gaps: Tensor) -> pd.DataFrame:
        """The mean of each row of `moved[edit, example]` over the mean gap, with its interval."""
        low, high = intervals.ratio_interval(moved.numpy(), gaps.numpy(), self.seed)
        return pd.DataFrame({"effect": (moved.mean(1) / gaps.mean()).numpy(), "low": low, "high": high}) + 0.0

    def summary(self, clean: Tensor, **settings: Any) -> dict[str, Any]:
        """Call it as soon as the scores are there: it stops the clock."""
        return {
            "metric": self.metric.name,
            "baseline": float(clean.mean()),
            "examples": len(self.batch),
            "executor": self.executor.name,
            "executor_reason": self.executor.reason,
            "seconds": time.perf_counter() - self.started,
            **settings,
            "seed": self.seed,
            "device": str(self.executor.device),
        }

    def warnings(self, clean: Tensor) -> list[str]:
        metric = self.metric
        if metric not in (ACCURACY, LOGIT_DIFF, LOGPROB, LOSS, PROB_DIFF):
            metric = choose_metric(None, self.batch)
            clean = sweep(self.executor, self.batch, [], [metric]).clean[0]
        evidence = _near_chance(metric, clean, self.batch, self.config)
        near = [f"The model is near chance on these examples ({evidence}), so there is little to explain."]
        return [*(near if evidence else []), *self.batch.warnings]

    def profile(self, table: pd.DataFrame, measure: str, values: Tensor | None = None, panels: bool = True) -> Profile:
        """`values[row of the table, example]` are the effects before averaging. Of a component's rows, the largest."""
        rows = by_size(table.reset_index(drop=True)).drop_duplicates("component")
        rows = rows.loc[[row for row, name in rows.component.items() if is_head(name)]]
        examples, name_of = {}, cache(partial(example_name, self.batch))
        for row in rows.itertuples() if values is not None and len(self.batch) > 1 else ():
            each = cast(Tensor, values)[row.Index]
            most = (each * (-1 if row.effect < 0 else 1)).topk(min(3, len(each))).indices.tolist()
            examples[row.component] = [(name_of(place), float(each[place])) for place in most if each[place] != 0]
        order = {name: place for place, name in enumerate(rows.component)}
        ranked = sorted(components(self.config, "z"), key=lambda head: order.get(str(head), len(order)))
        drawn = leading_panels(self.executor, self.batch, ranked, PAGE_WEIGHTS // 20) if panels else []
        return Profile(measure, rows, examples, drawn)

    def token_table(self) -> Table:
        batch, parts = self.batch[0], {}
        for name in ("source", "prompts", "corrupt", "answers", "wrong"):
            if (tokens := getattr(batch, name)) is not None:
                ids = unpadded(tokens[0])
                labels = self.answer_labels(ids) if name in ("answers", "wrong") else batch.labels(tokens[0])
                parts[name.removesuffix("s")] = labels, " ".join(map(str, ids))
        frame = pd.DataFrame([(name, *cells) for name, cells in parts.items()], columns=["part", "tokens", "ids"])
        return Table("The first example as the model reads it", frame)

    def inputs(self, batch: Batch) -> list[str]:
        """Each example's question as text, with any output that the decoder is given."""
        texts = [batch.codec.show(unpadded(row)) for row in batch.inputs]
        if batch.source is None:
            return texts
        given = [batch.codec.decode(unpadded(row)[1:]) for row in batch.prompts]
        return [f"{text} \u2192 {start}\u2026" if start else text for text, start in zip(texts, given, strict=True)]

    def answer_labels(self, tokens: Sequence[int]) -> list[str]:
        codec = self.batch.codec
        return [codec.decode([t]) if self.config.architecture == "classifier" else codec.label(t) for t in tokens]


def mark_rough(table: pd.DataFrame, measured: Measured) -> list[str]:
    """Rows that were only screened lose their interval, so that none passes for a measurement. Returns the warning."""
    if not measured.rough:
        return []
    table["exact"] = ~table.index.isin(measured.rough)
    table.loc[~table.exact, ["low", "high"]] = np.nan
    return [
        f"Only the {table.exact.sum()} largest effects are exact. The other {len(measured.rough)} were screened in "
        "bfloat16: they are rough, and have no interval."
    ]


def _near_chance(metric: Metric, values: Tensor, batch: Batch, config: Config) -> str | None:
    mean, count = float(values.mean()), len(values)
    if metric is ACCURACY:
        commonest = float(torch.unique(batch.answers, dim=0, return_counts=True)[1].max()) / count
        guess = max(
            commonest if count >= 20 and commonest < 0.9 else 0, float(config.outputs) ** -batch.answers.shape[1]
        )
        return f"accuracy {percent(mean)}, where guessing gives {percent(guess)}" if mean <= guess + 0.05 else None
    if metric in (LOGIT_DIFF, PROB_DIFF):
        ahead = float((values > 0).double().mean())
        return f"it prefers the right answer in {percent(ahead)} of them" if ahead <= 0.6 else None
    per_token = float(np.mean(values.numpy() if metric is LOSS else -values.numpy() / lengths(batch.answers).numpy()))
    uniform = math.log(config.outputs)
    return (
        f"loss {number(per_token, 3)} a token, where guessing gives {number(uniform, 3)}"
        if per_token > 0.9 * uniform
        else None
    )

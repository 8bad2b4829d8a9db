"""What every analysis starts from and ends with: an executor, a metric, intervals, warnings, and a summary."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
from torch import Tensor

from analyses.chance import JUDGED, chance_warnings
from interp.backends.backend import Backend, Choice, choose_backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.repeats import example_numbers
from interp.edits.checks import present
from interp.edits.positions import Indices
from interp.errors import InputError, whole_number
from interp.measure import intervals
from interp.measure.metrics import Metric, MetricSpec, choose_metric
from interp.measure.sweep import Measured, sweep
from interp.models.config import Config
from interp.models.lens import Model
from interp.models.sites import Component, Kind, Names, components, is_head, parse
from interp.models.tokens import unpadded
from interp.report.panels import PAGE_WEIGHTS, example_name, leading_panels
from interp.report.scores import by_size
from interp.report.views import Profile, Table
from interp.report.words import counted, number


@dataclass(frozen=True, eq=False)
class Evaluator:
    backend: Backend
    batch: Batch
    metric: Metric
    seed: int
    started: float

    @classmethod
    def of(cls, model: Model, data: Batch, metric: MetricSpec, executor: Choice, seed: int) -> "Evaluator":
        started, data, seed = time.perf_counter(), for_model(data, model), whole_number("seed", seed, 0)
        chosen = choose_metric(metric, data)
        return cls(choose_backend(model, data, executor), data, chosen, seed, started)

    @property
    def config(self) -> Config:
        return self.backend.config

    @cached_property
    def numbers(self) -> np.ndarray:
        """Rows share a number if they are copies of one example."""
        return example_numbers(self.batch)

    def held_out(self, validation: Batch | None) -> tuple["Evaluator", Batch]:
        """A setting to measure in, and examples to choose with: `validation`, or else a random half of these."""
        measuring = self.batch
        if validation is None:
            validation, measuring = self.batch.halves(self.seed)
        return replace(self, batch=measuring), for_model(validation, self.backend.model)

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

    def reaching(self, parts: Sequence[Component], positions: Indices) -> list[Component]:
        """Those with a token at one of the positions. If none has, all are left for `bind` to refuse."""
        if positions is None:
            return list(parts)
        feed = self.batch.feed(self.config)
        reached = {side: bool(present(feed, [side], positions).any()) for side in (False, True)}
        return [part for part in parts if reached[part.site.on_source]] or list(parts)

    def effects(
        self, names: Sequence[str], values: Tensor, *, drops_in_accuracy: bool = False, rows: Tensor | None = None
    ) -> pd.DataFrame:
        """The mean of each row of `values[component, example]`, with its interval. `rows` masks the examples."""
        array, numbers = values.double().numpy(), self.numbers
        if rows is not None:
            array, numbers = array[:, rows.numpy()], numbers[rows.numpy()]
        if drops_in_accuracy:
            low, high = intervals.accuracy_drop_interval(array, numbers)
        else:
            low, high = intervals.mean_interval(array, self.seed, numbers)
        return pd.DataFrame({"component": names, "effect": array.mean(1), "low": low, "high": high})

    def check_gap(self, clean: Tensor, corrupt: Tensor) -> list[str]:
        """A gap between clean and corrupt prompts that is nearly nothing is an error; one in doubt, a warning."""
        gaps, (on_clean, on_corrupt) = (clean - corrupt).numpy(), (number(float(x.mean())) for x in (clean, corrupt))
        both = f"{self.metric.name} is {on_clean} on clean prompts and {on_corrupt} on corrupt ones"
        if abs(gaps.mean()) <= max(1e-4, 1e-3 * np.abs(gaps).mean()):
            raise InputError(
                f"{both}; with a gap so near zero, patching has nothing to measure against. Use corrupt prompts that "
                "change the model's answer"
            )
        (least,), (most,) = intervals.mean_interval(gaps[None], self.seed, self.numbers)
        doubt = f"{both}, a gap whose 95% interval includes zero, so shares of it are unreliable."
        return [doubt] if least <= 0 <= most else []

    def shares(self, moved: Tensor, gaps: Tensor) -> pd.DataFrame:
        """The mean of each row of `moved[edit, example]` over the mean gap, with its interval."""
        low, high = intervals.ratio_interval(moved.numpy(), gaps.numpy(), self.seed, self.numbers)
        return pd.DataFrame({"effect": (moved.mean(1) / gaps.mean()).numpy(), "low": low, "high": high}) + 0.0

    def summary(self, clean: Tensor, **settings: Any) -> dict[str, Any]:
        """Call it as soon as the scores are there: it stops the clock."""
        if positions := settings.get("positions"):
            reached = present(self.batch.feed(self.config), {False, self.config.has_encoder}, positions)
            settings["examples_edited"] = int(reached.any(1).sum())
        return {
            "metric": self.metric.name,
            "baseline": float(clean.mean()),
            "examples": len(self.batch),
            "distinct_examples": int(self.numbers.max()) + 1,
            "executor": self.backend.name,
            "executor_reason": self.backend.reason,
            "seconds": time.perf_counter() - self.started,
            **settings,
            "seed": self.seed,
            "device": str(self.backend.device),
        }

    def warnings(self, clean: Tensor) -> list[str]:
        metric = self.metric
        if metric not in JUDGED:
            metric = choose_metric(None, self.batch)
            clean = sweep(self.backend, self.batch, [], [metric]).clean[0]
        found, distinct = chance_warnings(metric, clean, self.batch, self.config), int(self.numbers.max()) + 1
        if 2 * distinct <= len(self.batch):
            found.append(
                f"These {len(self.batch):,} rows repeat {counted(distinct, 'distinct example')}. The intervals count "
                "each once; for narrower ones, add examples that differ."
            )
        return [*found, *self.batch.warnings]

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
        drawn = leading_panels(self.backend, self.batch, ranked, PAGE_WEIGHTS // 20) if panels else []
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


def mark_screened(table: pd.DataFrame, measured: Measured) -> list[str]:
    """Rows that were only screened lose their interval, so that none passes for a measurement. Returns the warning."""
    if not measured.screened:
        return []
    table["exact"] = ~table.index.isin(measured.screened)
    table.loc[~table.exact, ["low", "high"]] = np.nan
    return [
        f"Only the {table.exact.sum()} largest effects are exact. The other {len(measured.screened)} were screened in "
        "bfloat16: they are approximate, and have no interval."
    ]

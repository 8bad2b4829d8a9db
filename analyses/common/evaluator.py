"""What every analysis starts from and ends with: a backend, a metric, intervals, warnings, and a summary."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from analyses.common.attention_panels import expect_panels
from analyses.common.chance import JUDGED, chance_warnings
from interp.backends.backend import Backend, Choice
from interp.backends.choice import choose_backend
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.repeats import example_numbers
from interp.edits.positions import Indices, present
from interp.errors import InputError, whole_number
from interp.measure.generation import extended_for_text
from interp.measure.metrics import METRICS, Metric, MetricSpec, choose_metric
from interp.measure.sweep import Trial, sweep
from interp.models.config import Config
from interp.models.model import AnyModel
from interp.models.opening import open_model
from interp.models.sites import Component, Kind, Names, components, parse
from interp.models.text import chat_settings
from interp.report.about import describe_setting
from interp.report.words import counted, number
from interp.results import verdicts
from interp.results.effects import Effects, Term, is_no_gap

Rows: TypeAlias = Sequence[str] | pd.DataFrame
Counted = Bool[Tensor, "#row example"] | None
"""The examples that count in each row's mean; by default, all."""


@dataclass(frozen=True, eq=False)
class Evaluator:
    backend: Backend
    batch: Batch
    metric: Metric
    seed: int
    started: float

    @classmethod
    def of(
        cls, model: AnyModel, data: Batch, metric: MetricSpec, executor: Choice, seed: int, *, generates: bool = False
    ) -> "Evaluator":
        started = time.perf_counter()
        model = open_model(model)
        data = for_model(data, model)
        seed = whole_number("seed", seed, 0)
        chosen = choose_metric(metric, data, generates=generates)
        backend = choose_backend(model, _extended(data, chosen, model.config), executor)
        expect_panels(backend, data)
        return cls(backend, data, chosen, seed, started)

    @property
    def config(self) -> Config:
        return self.backend.config

    @cached_property
    def extended(self) -> Batch:
        """The examples with all the positions that are run: for a metric of generated text, those of the texts too."""
        return _extended(self.batch, self.metric, self.config)

    @cached_property
    def numbers(self) -> np.ndarray:
        """Rows share a number if they are copies of one example."""
        return example_numbers(self.batch)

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
        feed = self.extended.feed(self.config)
        reached = {side: bool(present(feed, [side], positions).any()) for side in (False, True)}
        return [part for part in parts if reached[part.site.on_source]] or list(parts)

    def reached(self, trials: Sequence[Trial]) -> Bool[Tensor, "trial example"]:
        """Which examples have a token that each trial edits. The others say nothing of its effect."""
        feed = self.extended.feed(self.config)

        @cache
        def has(sides: frozenset[bool], positions: Indices) -> Tensor:
            if positions is None:
                return torch.ones(len(self.batch), dtype=torch.bool)
            return present(feed, sides, positions).any(1)

        reached = torch.zeros(len(trials), len(self.batch), dtype=torch.bool)
        for row, trial in zip(reached, trials, strict=True):
            for edit in trial:
                row |= has(frozenset(part.site.on_source for part in edit.components), edit.positions)
        return reached | ~reached.any(1, keepdim=True)  # a trial with no edits has no effect on any example

    def effects(self, rows: Rows, values: Tensor, *, gaps: Tensor | None = None, counted: Counted = None) -> Effects:
        """From `values[row, example]`. With `gaps`, an effect is the mean value as a share of the mean gap."""
        rows = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame({"component": rows})
        if counted is not None:
            values = values.masked_fill(~counted, torch.nan)
        term = Term(values.double().numpy(), None if gaps is None else gaps.double().numpy())
        return Effects(rows, [term], self.batch.to_frame, self.numbers)

    def drops(self, rows: Rows, clean: Tensor, edited: Tensor, *, counted: Counted = None) -> Effects:
        """The metric unedited, less the metric under each edit."""
        effects = self.effects(rows, clean - edited, counted=counted)
        if self.metric.generated is not None:
            effects = replace(effects, terms=[replace(effects.terms[0], jump=_usual_jump(clean, edited))])
        return replace(effects, baseline=clean.double().numpy(), of_accuracy=self.is_right_or_wrong(clean, edited))

    def is_right_or_wrong(self, *values: Tensor) -> bool:
        """Whether the metric is an accuracy. One of the user's own may be, and a few such values often do not vary."""
        if self.metric in METRICS.values():
            return self.metric.is_share_right
        return self.metric.is_share_right or all(map(_zeros_and_ones, values))

    def check_gap(self, clean: Tensor, corrupt: Tensor) -> list[str]:
        """A gap between clean and corrupt prompts that is nearly nothing is an error; one in doubt, a warning."""
        gaps = (clean - corrupt).numpy()
        on_clean, on_corrupt = (number(float(x.mean())) for x in (clean, corrupt))
        both = f"{self.metric.name} is {on_clean} on clean prompts and {on_corrupt} on corrupt ones"
        if is_no_gap(gaps):
            raise InputError(
                f"{both}; with a gap so near zero, patching has nothing to measure against. Use corrupt prompts that "
                "change the model's answer"
            )
        if len(set(self.numbers)) == 1 or verdicts.judge(Effects.of(gaps, numbers=self.numbers)).apart_from()[0]:
            return []
        return [f"{both}, a gap whose 95% interval includes zero, so shares of it are unreliable."]

    def summary(self, clean: Tensor, **settings: Any) -> dict[str, Any]:
        if positions := settings.get("positions"):
            reached = present(self.extended.feed(self.config), {False, self.config.has_encoder}, positions)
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
            **chat_settings(self.batch.codec),
            "seed": self.seed,
            "device": str(self.backend.device),
            "dtype": str(self.backend.model.dtype).removeprefix("torch."),
            "about": describe_setting(self.backend.model.name, self.config, self.batch),
        }

    def warnings(self, clean: Tensor, drops: Effects | None = None) -> list[str]:
        """If one of these `drops` shows that an edit helps, a model that begins at chance is nothing to warn of."""
        helped = drops is not None and verdicts.judge(drops.times(self.metric.sign)).below().any()
        is_scored = self.batch.answered and self.metric.generated is None
        found = self._chance_warnings(clean) if is_scored and not helped else []
        distinct = int(self.numbers.max()) + 1
        if distinct == 1 < len(self.batch):
            found.append(f"These {len(self.batch):,} rows are copies of one example, and count as one.")
        elif 2 * distinct <= len(self.batch):
            found.append(
                f"These {len(self.batch):,} rows repeat {counted(distinct, 'distinct example')}. The intervals count "
                "each once; for narrower ones, add examples that differ."
            )
        return [*found, *self.batch.warnings, *self.backend.model.warnings]

    def _chance_warnings(self, clean: Tensor) -> list[str]:
        metric = self.metric
        if metric not in JUDGED:
            metric = choose_metric(None, self.batch)
            clean = sweep(self.backend, self.batch, [], [metric]).clean[0]
        return chance_warnings(metric, clean, self.batch, self.config)


def _usual_jump(clean: Tensor, edited: Tensor) -> float:
    """How far an edit moves an example's value, where it does. If none does, the size of the values must serve."""
    changes = (clean - edited).abs()
    if changes.any():
        return float(changes[changes > 0].mean())
    return float(clean.max() - clean.min()) or float(clean.abs().max())


def _extended(batch: Batch, metric: Metric, config: Config) -> Batch:
    return batch if metric.generated is None else extended_for_text(batch, metric.generated.max_tokens, config)


def _zeros_and_ones(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())

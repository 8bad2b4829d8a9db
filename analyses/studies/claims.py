"""A claim about a mechanism, with what it must survive: other seeds, the untrained model, and an intervention."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analyses.studies.common import span, untrained
from analyses.studies.phrases import would_settle
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import counted, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.training.runs import Run

HOLDS = "holds"
UNTRAINED_TOO = "the untrained model passes too"
NOT_FOUND = "not found on every seed"
NOT_USED = "no intervention confirms it"
UNCLEAR = "unclear"

_REASONS = {
    NOT_FOUND: "a seed falls short",
    NOT_USED: "the intervention does too little",
    UNTRAINED_TOO: UNTRAINED_TOO,
}
_RULE = (
    "Each figure is the range over the trained models, or over the same models before training. A claim holds if its "
    "measure is shown to reach what it needs on every trained model and to fall short on every untrained one, and its "
    "intervention is shown to have the effect that it needs on every trained model. It fails if the opposite is shown "
    "for one of these, and is otherwise unclear."
)
_INTERVALS = (
    "Intervals are widened for the number of heads, models and claims. A figure from the weights, or from all inputs, "
    "is exact."
)


@dataclass(frozen=True)
class Claim:
    text: str
    measure: str
    """A share, which must reach `needs` on every trained model and on no untrained one."""
    needs: float
    intervention: str
    """Its effect is a share too, which must reach `effect_needs` on every trained model."""
    effect_needs: float = 0.05


Quantity = Effects | float
"""Of several rows, such as heads, the largest counts. A bare number is exact, or NaN if it could not be measured."""
Support = dict[Claim, tuple[Quantity, Quantity]]
"""For each claim, its measure and the effect of its intervention."""


@dataclass(frozen=True, eq=False)
class Check:
    """A quantity of one model against what a claim needs of it."""

    quantity: Quantity
    needs: float
    among: int = 1
    """How many such checks a report makes."""

    @property
    def value(self) -> float:
        if isinstance(self.quantity, Effects):
            return float(self.quantity.mean.max())
        return self.quantity

    @property
    def shown(self) -> verdicts.Shown:
        if not isinstance(self.quantity, Effects):
            return verdicts.Shown(np.array([self.quantity]), np.array([self.quantity]))
        return _of_largest(verdicts.judge(self.quantity, self.among * len(self.quantity.rows)))

    @property
    def reaches(self) -> bool:
        return bool(self.shown.within(self.needs, np.inf).item())

    @property
    def falls_short(self) -> bool:
        return bool(self.shown.below(self.needs).item())

    def examples_needed(self) -> int | None:
        if not isinstance(self.quantity, Effects):
            return None
        rows = len(self.quantity.rows)

        def settled(shown: verdicts.Shown) -> np.ndarray:
            return _of_largest(shown).apart_from(self.needs).repeat(rows)

        return verdicts.examples_needed(self.quantity, settled, self.among * rows)


@dataclass(frozen=True, eq=False)
class Trial:
    """A claim tried on one seed."""

    seed: int
    trained: Check
    effect: Check
    untrained: Check

    @property
    def checks(self) -> dict[str, Check]:
        return {"trained": self.trained, "effect": self.effect, "untrained": self.untrained}


def verdict(trials: Sequence[Trial]) -> str:
    if any(trial.untrained.reaches for trial in trials):
        return UNTRAINED_TOO
    if any(trial.trained.falls_short for trial in trials):
        return NOT_FOUND
    if any(trial.effect.falls_short for trial in trials):
        return NOT_USED
    return UNCLEAR if _unsettled(trials) else HOLDS


def claims_section(runs: Iterable[Run], evidence: Callable[[Run], Support]) -> Section:
    trials = _trials(runs, evidence)
    judged = {claim: verdict(own) for claim, own in trials.items()}
    table = pd.DataFrame(_row(claim, trial, judged[claim]) for claim, own in trials.items() for trial in own)
    overview = pd.DataFrame(_overview(claim, table[table.claim == claim.text]) for claim in trials)
    views = [Table("Claims and their controls", overview, _RULE), Table("Each model", table, _INTERVALS)]
    summary = {"verdicts": {claim.text: found for claim, found in judged.items()}}
    finding = _finding(trials, judged, table.seed.nunique())
    return Section("What the evidence supports", finding, views, summary=summary, tables={"claims": table})


def _of_largest(shown: verdicts.Shown) -> verdicts.Shown:
    """Bounds that hold for all the rows at once also bound the largest, whichever it is."""
    return verdicts.Shown(shown.low.max(keepdims=True), shown.high.max(keepdims=True))


def _unsettled(trials: Sequence[Trial]) -> list[Check]:
    checks = [check for trial in trials for check in trial.checks.values()]
    return [check for check in checks if not check.reaches and not check.falls_short]


def _trials(runs: Iterable[Run], evidence: Callable[[Run], Support]) -> dict[Claim, list[Trial]]:
    found = [(run.spec.seed, evidence(run), evidence(untrained(run))) for run in runs]
    among = sum(len(support) for _, support, _ in found)
    trials: dict[Claim, list[Trial]] = {}
    for seed, support, control in found:
        for claim, (measure, effect) in support.items():
            trial = Trial(
                seed,
                trained=Check(measure, claim.needs, among),
                effect=Check(effect, claim.effect_needs, among),
                untrained=Check(control[claim][0], claim.needs, among),
            )
            trials.setdefault(claim, []).append(trial)
    return trials


def _row(claim: Claim, trial: Trial, found: str) -> dict[str, object]:
    row: dict[str, object] = {"claim": claim.text, "seed": trial.seed}
    row |= {name: check.value for name, check in trial.checks.items()}
    row["verdict"] = found
    for name, check in trial.checks.items():
        shown = check.shown
        row |= {f"{name} low": shown.low.item(), f"{name} high": shown.high.item()}
    return row


def _overview(claim: Claim, rows: pd.DataFrame) -> dict[str, str]:
    return {
        "claim": claim.text,
        "verdict": rows.verdict.iloc[0],
        "measure": f"{claim.measure}; needs {claim.needs:.0%}",
        "trained": span(rows.trained, percent),
        "untrained": span(rows.untrained, percent),
        "intervention": f"{claim.intervention}; needs {claim.effect_needs:.0%}",
        "effect": span(rows.effect, percent),
    }


def _finding(trials: Mapping[Claim, Sequence[Trial]], judged: Mapping[Claim, str], seeds: int) -> str:
    held = [claim.text for claim, found in judged.items() if found == HOLDS]
    scope = f"On {counted(seeds, 'seed')}"
    sentences = [f"{scope}, no claim is shown."]
    if held:
        sentences = [f"{scope}, and not before training, {'; '.join(held)}."]
    unclear = [claim for claim, found in judged.items() if found == UNCLEAR]
    questions = [f"whether {claim.text}{would_settle(_examples_needed(trials[claim]))}" for claim in unclear]
    if questions:
        sentences.append(f"It is unclear {'; '.join(questions)}.")
    for failure, reason in _REASONS.items():
        failed = [f"that {claim.text}" for claim, found in judged.items() if found == failure]
        if failed:
            sentences.append(f"Since {reason}, it is not shown {'; nor '.join(failed)}.")
    return " ".join(sentences)


def _examples_needed(trials: Sequence[Trial]) -> int | None:
    needed = [check.examples_needed() for check in _unsettled(trials)]
    return None if None in needed else max(filter(None, needed))

"""A claim about a mechanism, with what it must survive: other seeds, the untrained model, and an intervention."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from analyses.studies.common import span, untrained
from interp.report.views import Section, Table
from interp.report.words import counted, listed, percent
from tasks.training.runs import Run

HOLDS, UNTRAINED_TOO, NOT_FOUND, NOT_USED = (
    "holds", "the untrained model passes too", "not found on every seed", "no intervention confirms it"
)  # fmt: skip


@dataclass(frozen=True)
class Claim:
    text: str
    measure: str
    """A share, which must reach `needs` on every trained model and on no untrained one."""
    needs: float
    intervention: str
    """Its effect is a share too, which must reach `effect_needs` on every trained model."""
    effect_needs: float = 0.05


Evidence = Callable[[Run], Mapping[Claim, tuple[float, float]]]
"""For each claim, its measure and the effect of its intervention."""


def claims_section(runs: Iterable[Run], evidence: Evidence) -> Section:
    rows = []
    for run in runs:
        control = evidence(untrained(run))
        rows += [(claim, run.spec.seed, *found, control[claim][0]) for claim, found in evidence(run).items()]
    table = pd.DataFrame(rows, columns=["claim", "seed", "trained", "effect", "untrained"])
    judged = {claim: table[table.claim == claim] for claim in dict.fromkeys(table.claim)}
    verdicts = {claim: verdict(claim, own) for claim, own in judged.items()}
    overview = pd.DataFrame(
        {
            "claim": claim.text,
            "verdict": verdicts[claim],
            "measure": f"{claim.measure}; needs {claim.needs:.0%}",
            "trained": span(own.trained, percent),
            "untrained": span(own.untrained, percent),
            "intervention": f"{claim.intervention}; needs {claim.effect_needs:.0%}",
            "effect": span(own.effect, percent),
        }
        for claim, own in judged.items()
    )
    held = [claim.text for claim, found in verdicts.items() if found == HOLDS]
    failed = [f"that {claim.text} ({found})" for claim, found in verdicts.items() if found != HOLDS]
    seeds = counted(table.seed.nunique(), "seed")
    finding = f"On {seeds}, and not before training, {'; '.join(held)}." if held else f"On {seeds}, no claim holds."
    finding += f" It is not shown {listed(failed)}." * bool(failed)
    rule = (
        "Each figure is the range over the trained models, or over the same models before training. A claim holds if "
        "its measure reaches what it needs on every trained model and on no untrained one, and its intervention has "
        "the effect that it needs on every trained model."
    )
    table = table.assign(claim=[claim.text for claim in table.claim], verdict=[verdicts[c] for c in table.claim])
    views = [Table("Claims and their controls", overview, rule), Table("Each model", table)]
    summary = {"verdicts": {claim.text: found for claim, found in verdicts.items()}}
    return Section("What the evidence supports", finding, views, summary=summary, tables={"claims": table})


def verdict(claim: Claim, rows: pd.DataFrame) -> str:
    if (rows.untrained >= claim.needs).any():
        return UNTRAINED_TOO
    if not (rows.trained >= claim.needs).all():
        return NOT_FOUND
    return HOLDS if (rows.effect >= claim.effect_needs).all() else NOT_USED

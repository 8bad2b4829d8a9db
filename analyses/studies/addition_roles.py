"""What each head of an addition model does: a score on validation sums names a role, and a test on others checks it."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from analyses.attribute import attribute
from analyses.patch import patch
from analyses.studies import routes
from analyses.studies.claims import Claim, Quantity, Support
from analyses.studies.common import untrained
from analyses.studies.lab import Lab
from analyses.studies.routes import FOLLOWS, NO, UNCLEAR, YES, Route
from analyses.studies.samples import stacked
from interp.data.batch import Batch
from interp.errors import InputError
from interp.models.sites import Stack
from interp.models.tokens import lengths
from interp.report import figures, findings
from interp.report.section import Section
from interp.report.views import Figure, Table
from interp.report.words import percent
from interp.results import verdicts
from interp.results.effects import Effects, Term
from tasks.addition import column_sums
from tasks.training.runs import Run

ALIGNMENT = "digit alignment"
OPERATOR = "operator"
DETECTION = "carry detection"
PROPAGATION = "carry propagation"
OUTPUT = "output"
ROLES = (ALIGNMENT, OPERATOR, DETECTION, PROPAGATION, OUTPUT)
WRITES = 0.05
"""A head is named for output if it is shown to write this share of the logit difference directly."""
CONFIRMS = 0.05
"""A role is confirmed if its intervention's effect is shown to lie above this."""
CONFIRMED = "confirmed"
NOT_CONFIRMED = "not confirmed"

_READERS: tuple[Stack, ...] = ("enc", "cross")
"""The stacks whose keys are the sum's tokens."""
_CUT = "Cut that attention: the drop in accuracy."
_METHODS = {
    ALIGNMENT: ("Attention to the digits of the query's own column, itself apart.", _CUT),
    OPERATOR: ("Attention to the plus sign.", _CUT),
    DETECTION: (
        "Attention to the column on the right, from which a carry would come.",
        "Patch the head from a sum in which that column's carry is reversed: the share of the logit difference lost.",
    ),
    PROPAGATION: (
        "Attention to a column further right, where every column between sums to 9.",
        "The same patch, where the reversed carry reaches the scored digit through such columns.",
    ),
    OUTPUT: (
        "The share of the logit difference that the head writes directly.",
        "Patch only what reaches the logits through no other head: the share of the logit difference lost.",
    ),
}


@dataclass(frozen=True, eq=False)
class _Score:
    """The heads of one stack, scored for one role."""

    role: str
    values: Effects
    even: Effects | None = None
    """For attention, what an even share would be."""

    @property
    def excess(self) -> Effects:
        return self.values if self.even is None else self.values.less(self.even)

    @property
    def threshold(self) -> float:
        return WRITES if self.even is None else FOLLOWS + self.even.mean.item()


@dataclass(frozen=True, eq=False)
class Roles:
    """One model's attention scores, after training and before, and the effects of the interventions that test them."""

    scores: list[_Score]
    untrained_scores: list[_Score]
    effects: dict[str, Effects]
    """By role."""

    @classmethod
    def of(cls, lab: Lab, run: Run) -> "Roles":
        return cls(_attention_scores(lab, run), _attention_scores(lab, untrained(run)), _interventions(lab, run))

    def evidence(self, *, trained: bool) -> Support:
        scores = self.scores if trained else self.untrained_scores
        support: Support = {}
        for role in (ALIGNMENT, OPERATOR, DETECTION, PROPAGATION):
            excess = stacked([score.excess for score in scores if score.role == role])
            effect: Quantity = np.nan
            if trained and role in self.effects:
                effect = _of_named_heads(self.effects[role], excess)
            support[_claim(role)] = excess, effect
        return support


def _claim(role: str) -> Claim:
    score, test = (text.removesuffix(".") for text in _METHODS[role])
    text = f"a head does {role}"
    if role == OPERATOR:
        text = "a head reads the operator"
    return Claim(text, f"{score}, less an even share", FOLLOWS, test, CONFIRMS)


def _of_named_heads(effects: Effects, excess: Effects) -> Effects:
    """Of the heads that the score names, or else of its best. The largest counts, so one confirmed head is enough."""
    heads = excess.rows.component
    named = verdicts.judge(excess, len(ROLES) * len(heads)).above(FOLLOWS)
    if not named.any():
        named = np.arange(len(heads)) == excess.mean.argmax()
    return effects.take(effects.rows.component.isin(heads[named]))


def roles_section(lab: Lab, run: Run, roles: Roles) -> Section:
    table, by_mlps = _role_table(lab, run, roles)
    sentences = [_sentence(role, table[table.role == role]) for role in ROLES]
    named = table.named == YES
    finding = (
        f"For seed {run.spec.seed}, an intervention confirms {(table.verdict == CONFIRMED).sum()} of the "
        f"{named.sum()} roles that the scores name. {' '.join(sentences)}"
    )
    if not np.isnan(by_mlps):
        finding += f" The decoder's MLPs write {percent(by_mlps)} of the logit difference directly."
    methods = pd.DataFrame([(role, *how) for role, how in _METHODS.items()], columns=["role", "score", "intervention"])
    rule = (
        f"A score names a role if it is shown to pass its threshold: an even share of attention plus {FOLLOWS}, or "
        f"{WRITES} for output. Attention that the head had before training names no role. The role is confirmed if "
        f"the effect is shown to be above {CONFIRMS}, not confirmed if below, and otherwise unclear. Heads are tested "
        "singly, so one with a backup can go unconfirmed."
    )
    views = [
        _role_map("Scores", table, "score"),
        _role_map("Effects of the interventions", table, "effect"),
        Table("Roles", table[named | (table.named == UNCLEAR)], rule),
        Table("How each role is measured", methods, "Scores are from validation sums, and effects from test sums."),
    ]
    summary = {"written_by_mlps": None if np.isnan(by_mlps) else by_mlps}
    return Section("Roles", finding, views, summary=summary, tables={"roles": table})


def role_routes(batch: Batch, stack: Stack) -> dict[str, Route]:
    """Columns count from the hundreds, 0. The decoder's first query, which gives the thousands, has column -1."""
    key_column = torch.tensor([0, 1, 2, 0, 0, 1, 2])
    key_is_digit = torch.arange(7) != 3
    if stack == "enc":
        query_column = key_column
        query_is_digit = key_is_digit
        not_itself = ~torch.eye(7, dtype=torch.bool)
    else:
        query_column = torch.arange(4) - 1
        query_is_digit = torch.ones(4, dtype=torch.bool)
        not_itself = torch.ones(4, 7, dtype=torch.bool)
    ahead = key_column - query_column[:, None]
    both_digits = query_is_digit[:, None] & key_is_digit
    between = (query_column[:, None, None] < torch.arange(3)) & (torch.arange(3) < key_column[:, None])
    nines = torch.from_numpy(column_sums(batch.inputs.numpy()) == 9)
    only_nines_between = (nines[:, None, None] | ~between).all(3)
    found = {
        ALIGNMENT: both_digits & not_itself & (ahead == 0),
        OPERATOR: query_is_digit[:, None] & ~key_is_digit,
        DETECTION: both_digits & (ahead == 1),
        PROPAGATION: both_digits & (ahead > 1) & only_nines_between,
    }
    return {role: route.expand(len(batch), -1, -1) for role, route in found.items()}


def carry_distances(pairs: Batch) -> torch.Tensor:
    """How many columns right of the scored digit each pair's changed digit lies."""
    assert pairs.corrupt is not None
    return (pairs.inputs != pairs.corrupt).int().argmax(1) % 4 - (lengths(pairs.prompts) - 2)


def _sentence(role: str, rows: pd.DataFrame) -> str:
    heads = {verdict: findings.named(own, findings.row_name) for verdict, own in rows.groupby("verdict")}
    asides = [f"{verdict}: {heads[verdict]}" for verdict in (NOT_CONFIRMED, UNCLEAR) if verdict in heads]
    aside = f" ({'; '.join(asides)})" if asides else ""
    return f"{role.capitalize()}: {heads.get(CONFIRMED, 'none')}{aside}."


def _role_table(lab: Lab, run: Run, roles: Roles) -> tuple[pd.DataFrame, float]:
    """Also the share of the logit difference that the MLPs write."""
    written, by_mlps = _written(lab, run)
    looked_at = sum(len(score.values.rows) for score in [*roles.scores, written])
    tables = []
    for score, before in zip(roles.scores, roles.untrained_scores, strict=True):
        named = routes.follows(score.excess, before.excess, looked_at)
        tables.append(_rows(score).assign(untrained=before.values.mean, named=named))
    shares = verdicts.judge(written.values, looked_at)
    named = np.select([shares.above(WRITES), shares.below(WRITES)], [YES, NO], UNCLEAR)
    tables.append(_rows(written).assign(named=named))
    table = pd.concat(tables, ignore_index=True)
    tested = max(1, int((table.named == YES).sum()))  # named on other sums, so only these are looked at
    effects = pd.concat(_judged(role, found, tested) for role, found in roles.effects.items())
    table = table.merge(effects, how="left", on=["role", "component"])
    may_be_used = (table.named == UNCLEAR) & (table.verdict != NOT_CONFIRMED)
    table["verdict"] = np.select([table.named == YES, may_be_used], [table.verdict.fillna(UNCLEAR), UNCLEAR], "")
    return table, by_mlps


def _rows(score: _Score) -> pd.DataFrame:
    return score.values.rows.assign(role=score.role, score=score.values.mean, threshold=score.threshold)


def _judged(role: str, effects: Effects, tested: int) -> pd.DataFrame:
    rows = []
    for row in range(len(effects.rows)):
        shown = verdicts.judge(effects.take([row]), tested)
        verdict = np.select([shown.above(CONFIRMS), shown.below(CONFIRMS)], [CONFIRMED, NOT_CONFIRMED], UNCLEAR)
        rows.append(verdict.item())
    return effects.table[["component", "effect", "low", "high"]].assign(role=role, verdict=rows)


def _attention_scores(lab: Lab, run: Run) -> list[_Score]:
    batch = run.task.data("validation", lab.examples(2000))
    patterns = routes.patterns_of(run, batch)
    scores = []
    for stack in _READERS:
        heads = [head for head in routes.heads_of(run) if head.site.stack == stack]
        for role, route in role_routes(batch, stack).items():
            attention = routes.attention_along(patterns, heads, route)
            scores.append(_Score(role, attention, routes.even_share(route, causal=False)))
    return scores


def _written(lab: Lab, run: Run) -> tuple[_Score, float]:
    """Each head's share of the logit difference, and that of the MLPs; NaN unless there is a difference to share."""
    written = attribute(run.model, run.task.pairs("validation", lab.examples(500)), total=False).effects
    whole = written.values.sum(0)
    is_real = verdicts.judge(Effects.of(whole)).above().item()
    values = written.values if is_real else np.full_like(written.values, np.nan)
    shares = replace(Effects.of(values, written.rows.component.tolist()), terms=[Term(values, whole)])
    names = shares.rows.component
    writers = [str(head) for head in routes.heads_of(run) if head.site.stack != "enc"]
    return _Score(OUTPUT, shares.take(names.isin(writers))), float(shares.mean[names.str.endswith(".mlp")].sum())


def _interventions(lab: Lab, run: Run) -> dict[str, Effects]:
    batch = run.task.data("test", lab.examples(500))
    readers = [head for head in routes.heads_of(run) if head.site.stack in _READERS]
    effects = {}
    for role in (ALIGNMENT, OPERATOR):
        cuts = {str(head): {head: role_routes(batch, head.site.stack)[role]} for head in readers}
        effects[role] = routes.drops_under_cuts(run, batch, cuts)
    count = lab.examples(300)
    pairs = run.task.pairs("test", 20 * count)
    distances = carry_distances(pairs)
    for role, chosen in ((DETECTION, distances == 1), (PROPAGATION, distances > 1), (OUTPUT, distances > 0)):
        with suppress(InputError):  # a model that cannot tell the two sums apart has no effect to confirm
            to = "logits" if role == OUTPUT else None
            effects[role] = patch(run.model, pairs[chosen.nonzero()[:count, 0]], direction="noise", to=to).effects
    return effects


def _role_map(title: str, table: pd.DataFrame, value: str) -> Figure:
    grid = table.pivot(index="component", columns="role", values=value).loc[table.component.unique(), list(ROLES)]
    return figures.heatmap(
        title, grid, x=ROLES, y=list(grid.index), x_title="role", y_title="head", value_title=value, limit=1
    )

"""What each head of an addition model does: a score on validation sums names a role, and a test on others checks it."""

from contextlib import suppress

import numpy as np
import pandas as pd
import torch

from analyses.attribute import attribute
from analyses.patch import patch
from analyses.studies import routes
from analyses.studies.claims import Claim
from analyses.studies.common import untrained
from analyses.studies.lab import Lab
from analyses.studies.routes import FOLLOWS, Route
from interp.data.batch import Batch
from interp.errors import InputError
from interp.models.sites import Stack
from interp.models.tokens import lengths
from interp.report import figures
from interp.report.views import Figure, Section, Table
from interp.report.words import listed, percent
from tasks.addition import column_sums
from tasks.training.runs import Run

ALIGNMENT, OPERATOR, DETECTION, PROPAGATION, OUTPUT = ROLES = (
    "digit alignment", "operator", "carry detection", "carry propagation", "output"
)  # fmt: skip
WRITES = 0.05
"""A head is named for output if it writes this share of the logit difference directly."""
CONFIRMS = 0.05
"""A role is confirmed if the whole interval of its intervention's effect lies above this."""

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


def role_evidence(lab: Lab, run: Run) -> dict[Claim, tuple[float, float]]:
    """Of the heads that a score names, the one with the largest effect; so a claim holds if any is confirmed."""
    table = _scores(lab, run)[0].assign(low=0.0)
    if run.step:
        table = table.drop(columns="low").merge(_interventions(lab, run), how="left", on=["role", "component"])
    table["lead"], found = table.score - table.threshold + FOLLOWS, {}
    for role in (ALIGNMENT, OPERATOR, DETECTION, PROPAGATION):
        score, test = (text.removesuffix(".") for text in _METHODS[role])
        rows = table[table.role == role].fillna({"low": 0})
        text = "a head reads the operator" if role == OPERATOR else f"a head does {role}"
        claim = Claim(
            text, f"{score}, less an even share", FOLLOWS, f"{test}, at the low end of its interval", CONFIRMS
        )
        found[claim] = rows.lead.max(), max(rows.low[rows.lead >= FOLLOWS], default=0.0)
    return found


def roles_section(lab: Lab, run: Run) -> Section:
    scores, by_mlps = _scores(lab, run)
    scores["untrained"] = _scores(lab, untrained(run))[0].score.where(scores.role != OUTPUT)
    table = scores.merge(_interventions(lab, run), how="left", on=["role", "component"])
    named = (table.score >= table.threshold) & ~(table.untrained >= table.threshold)
    table["verdict"] = np.select([named & (table.low > CONFIRMS), named], ["confirmed", "not confirmed"], "")
    sentences = []
    for role in ROLES:
        confirmed, doubtful = (
            table.component[(table.role == role) & (table.verdict == verdict)].tolist()
            for verdict in ("confirmed", "not confirmed")
        )
        aside = f" (named by the score, but not confirmed: {listed(doubtful)})" if doubtful else ""
        sentences.append(f"{role.capitalize()}: {listed(confirmed)}{aside}.")
    finding = (
        f"For seed {run.spec.seed}, an intervention confirms {(table.verdict == 'confirmed').sum()} of the "
        f"{named.sum()} roles that the scores name. {' '.join(sentences)} The decoder's MLPs write {percent(by_mlps)} "
        "of the logit difference directly."
    )
    methods = pd.DataFrame([(role, *how) for role, how in _METHODS.items()], columns=["role", "score", "intervention"])
    rule = (
        f"A score names a role from its threshold up: an even share of attention plus {FOLLOWS}, or {WRITES} for "
        "output. Attention that the head had before training names no role. The role is confirmed if the effect's "
        f"95% interval lies above {CONFIRMS}. Heads are tested singly, so one with a backup can go unconfirmed."
    )
    views = [
        _role_map("Scores", table, "score"),
        _role_map("Effects of the interventions", table, "effect"),
        Table("Roles", table[named], rule),
        Table("How each role is measured", methods, "Scores are from validation sums, and effects from test sums."),
    ]
    return Section("Roles", finding, views, summary={"written_by_mlps": by_mlps}, tables={"roles": table})


def role_routes(batch: Batch, stack: Stack) -> dict[str, Route]:
    """Columns count from the hundreds, 0. The decoder's first query, which gives the thousands, has column -1."""
    keys, digit = torch.tensor([0, 1, 2, 0, 0, 1, 2]), torch.arange(7) != 3
    queries, asks = (keys, digit) if stack == "enc" else (torch.arange(4) - 1, torch.ones(4, dtype=torch.bool))
    ahead, digits = keys - queries[:, None], asks[:, None] & digit
    others = ~torch.eye(7, dtype=torch.bool) if stack == "enc" else digits
    between = (queries[:, None, None] < torch.arange(3)) & (torch.arange(3) < keys[:, None])
    nines = torch.from_numpy(column_sums(batch.inputs.numpy()) == 9)
    found = {
        ALIGNMENT: digits & others & (ahead == 0),
        OPERATOR: asks[:, None] & ~digit,
        DETECTION: digits & (ahead == 1),
        PROPAGATION: digits & (ahead > 1) & (nines[:, None, None] | ~between).all(3),
    }
    return {role: route.expand(len(batch), -1, -1) for role, route in found.items()}


def carry_distances(pairs: Batch) -> torch.Tensor:
    """How many columns right of the scored digit each pair's changed digit lies."""
    assert pairs.corrupt is not None
    return (pairs.inputs != pairs.corrupt).int().argmax(1) % 4 - (lengths(pairs.prompts) - 2)


def _scores(lab: Lab, run: Run) -> tuple[pd.DataFrame, float]:
    """Also the share of the logit difference that the MLPs write."""
    batch, rows = run.task.data("validation", lab.examples(2000)), []
    patterns = routes.patterns_of(run, batch)
    written = attribute(run.model, run.task.pairs("validation", lab.examples(500)), total=False).to_frame()
    shares = written.set_index("component").effect / written.effect.sum()
    for head in routes.heads_of(run):
        if head.site.stack != "dec":
            for role, route in role_routes(batch, head.site.stack).items():
                threshold = routes.even_share(route, causal=False) + FOLLOWS
                rows.append((str(head), role, routes.attention_along(patterns, head, route), threshold))
        if head.site.stack != "enc":
            rows.append((str(head), OUTPUT, shares[str(head)], WRITES))
    table = pd.DataFrame(rows, columns=["component", "role", "score", "threshold"])
    return table, float(shares[shares.index.str.endswith(".mlp")].sum())


def _interventions(lab: Lab, run: Run) -> pd.DataFrame:
    batch, count, tables = run.task.data("test", lab.examples(500)), lab.examples(300), []
    readers = [head for head in routes.heads_of(run) if head.site.stack != "dec"]
    for role in (ALIGNMENT, OPERATOR):
        costs = routes.costs_of_cuts(run, batch, [{h: role_routes(batch, h.site.stack)[role]} for h in readers])
        tables.append(costs.assign(component=list(map(str, readers)), role=role))
    pairs = run.task.pairs("test", 20 * count)
    distances = carry_distances(pairs)
    for role, chosen in ((DETECTION, distances == 1), (PROPAGATION, distances > 1), (OUTPUT, distances > 0)):
        with suppress(InputError):  # a model that cannot tell the two sums apart has no effect to confirm
            to = "logits" if role == OUTPUT else None
            effects = patch(run.model, pairs[chosen.nonzero()[:count, 0]], direction="noise", to=to).to_frame()
            tables.append(effects[["component", "effect", "low", "high"]].assign(role=role))
    return pd.concat(tables)


def _role_map(title: str, table: pd.DataFrame, value: str) -> Figure:
    grid = table.pivot(index="component", columns="role", values=value).loc[table.component.unique(), list(ROLES)]
    return figures.heatmap(
        title, grid, x=ROLES, y=list(grid.index), x_title="role", y_title="head", value_title=value, limit=1
    )

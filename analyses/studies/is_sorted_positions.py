"""Why an is-sorted model holds or fails on long lists: its position embeddings, and where its attention goes."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from analyses.studies.claims import Claim, Support
from analyses.studies.routes import FOLLOWS, attention_along, heads_of, logits_of, patterns_of, right
from analyses.weights.view import position_figures
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.measure.weight_circuits import Circuits
from interp.models.sites import components
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Figure, Table, View
from interp.report.words import listed, number, percent
from interp.results.effects import Effects
from tasks.is_sorted import TRAINED, IsSorted
from tasks.task import Split
from tasks.training.runs import Run
from tasks.training.trainer import initial_state

_POSITIONS_DRAWN = 48
_LENGTH_DRAWN = 64


def order_evidence(run: Run, examples: int) -> Support:
    """The two lists of a pair differ by one swap, so a head's attention between them moves only if it reads order."""
    task = run.task_with(length=TRAINED[-1], negatives="one-swap")
    batch = task.data("test", examples)
    lists = batch.prompts
    places = torch.arange(TRAINED[-1])
    falls = (places == places[:, None] - 1) & (lists[:, None] > lists[:, :, None])
    swapped = falls.any(2).any(1)
    seen = patterns_of(run, task.batch(lists[swapped].numpy()))
    in_order = patterns_of(run, task.batch(lists.sort().values[swapped].numpy()))
    heads = heads_of(run)
    moved = attention_along(seen, heads, falls[swapped]).less(attention_along(in_order, heads, falls[swapped]))
    either_way = Effects.of(np.concatenate([moved.values, -moved.values]))
    even = [BoundEdit(tuple(components(run.spec.config, "q")), Zero())]
    lost = right(logits_of(run, batch), batch) - right(logits_of(run, batch, even), batch)
    claim = Claim(
        f"attention with “{cast(IsSorted, task).positions}” reacts to a fall between neighbours",
        "The most that any head's attention to the previous value moves when the two are swapped",
        FOLLOWS,
        "Set all queries to zero, so that values no longer steer attention: the drop in accuracy on one-swap lists",
    )
    return {claim: (either_way, Effects.of(lost, of_accuracy=True))}


def embeddings_section(run: Run) -> Section:
    """Weight decay only shrinks an embedding, so one that has turned has had a gradient."""
    circuits = Circuits.of(run.model)
    used = TRAINED[-1]
    final = circuits.state["pos_embed.W_pos"].double()
    initial = initial_state(run.spec)["pos_embed.W_pos"].double()
    turned = functional.cosine_similarity(final, initial).clamp(-1, 1).acos().rad2deg()
    table = pd.DataFrame({"position": range(len(final)), "norm": final.norm(dim=1), "degrees turned": turned})
    early = table[:used].mean()
    late = table[used:].mean()
    finding = (
        f"For seed {run.spec.seed}, the first {used} learned positions turned by {early['degrees turned']:.1f} degrees "
        f"in training and end with a norm of {number(early.norm, 2)}, on average. The other {len(table) - used} turned "
        f"by {late['degrees turned']:.1f} degrees, and have a norm of {number(late.norm, 2)}."
    )
    views = [
        figures.heatmap(
            "The embeddings",
            final[:_POSITIONS_DRAWN].T,
            x=range(_POSITIONS_DRAWN),
            y=range(final.shape[1]),
            x_title="position",
            y_title="dimension",
            value_title="weight",
            caption=f"The first {_POSITIONS_DRAWN} of {len(final)} positions.",
        ),
        *position_figures(circuits.position_similarity()),
        figures.lines("Turn from the initial embedding", table, x="position", y="degrees turned"),
    ]
    return Section("Learned positions", finding, views, tables={"positions": table})


def attention_section(runs: Mapping[str, Run], lengths: Sequence[int], examples: int) -> Section:
    """One head of each scheme is chosen on validation lists of a trained length, and followed to other lengths."""
    table = pd.concat(
        (
            _locality(run, length, examples).assign(positions=scheme)
            for scheme, run in runs.items()
            for length in lengths
        ),
        ignore_index=True,
    )
    chosen = pd.DataFrame(
        {"positions": scheme, "component": _local_head(run, examples)} for scheme, run in runs.items()
    )
    followed = chosen.merge(table)
    clauses = []
    for scheme, rows in followed.groupby("positions", sort=False):
        shares = rows.set_index("length").neighbours
        clauses.append(f"from {percent(shares[TRAINED[-1]])} to {percent(shares[lengths[-1]])} for “{scheme}”")
    finding = (
        f"For seed {next(iter(runs.values())).spec.seed}, take each scheme's head with the most attention to "
        f"neighbours on validation lists. From length {TRAINED[-1]} to {lengths[-1]}, that goes {listed(clauses)}."
    )
    entropy = table.groupby(["positions", "length"], sort=False).entropy.mean().reset_index()
    near = "On sorted test lists: the share that a token gives to the two beside it, in each scheme's chosen head."
    spread = "In nats, averaged over heads and tokens. Even attention over n keys has log n."
    views: list[View] = [
        figures.lines(
            "Attention to neighbours", followed, x="length", y="neighbours", by="positions", log_x=True, caption=near
        ),
        figures.lines(
            "Entropy of attention", entropy, x="length", y="entropy", by="positions", log_x=True, caption=spread
        ),
        *(_mean_pattern(runs[scheme], scheme, head, examples) for scheme, head in chosen.itertuples(index=False)),
        Table("Every head", table),
    ]
    return Section("Attention beyond the trained lengths", finding, views, tables={"attention": table})


def _local_head(run: Run, examples: int) -> str:
    table = _locality(run, TRAINED[-1], examples, "validation")
    return str(table.component[table.neighbours.idxmax()])


def _patterns(run: Run, length: int, examples: int, split: Split = "test") -> dict[str, torch.Tensor]:
    """Each head's `[row, query, key]` on sorted lists, which are every other list."""
    patterns = patterns_of(run, run.task_with(length=length).data(split, examples)[::2])
    return {str(head): patterns[head.site][:, :, head.head] for head in heads_of(run)}


def _locality(run: Run, length: int, examples: int, split: Split = "test") -> pd.DataFrame:
    beside = torch.from_numpy(np.abs(np.subtract.outer(range(length), range(length))) == 1)
    rows = [
        (
            head,
            length,
            float((pattern.mean(0) * beside).sum(1).mean()),
            float(torch.special.entr(pattern).sum(2).mean()),
        )
        for head, pattern in _patterns(run, length, examples, split).items()
    ]
    return pd.DataFrame(rows, columns=["component", "length", "neighbours", "entropy"])


def _mean_pattern(run: Run, scheme: str, head: str, examples: int) -> Figure:
    return figures.heatmap(
        f"{head} with positions={scheme}, at length {_LENGTH_DRAWN}",
        _patterns(run, _LENGTH_DRAWN, examples)[head].mean(0),
        x=range(_LENGTH_DRAWN),
        y=range(_LENGTH_DRAWN),
        x_title="key",
        y_title="query",
        value_title="mean attention",
        signed=False,
    )

"""A circuit and its proof, in words."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from analyses.circuit.faithfulness import ROUNDING
from analyses.circuit.stability import STABLE
from analyses.common.place_views import would_settle
from interp.report.findings import is_one_example, joined
from interp.report.words import counted, number, percent, with_interval
from interp.results import verdicts
from interp.results.effects import Effects
from interp.results.result import Result

Summary = Mapping[str, Any]


def of_found(scores: Result, of_kl: Effects) -> str:
    summary = scores.summary
    learnt = summary["method"] == "mask"
    in_both = f", with a margin, in both {summary['metric']} and KL" if learnt and summary["metric"] != "kl" else ""
    chosen = (
        f"The circuit has {_size(summary)}. It is the smallest found to reach a faithfulness of "
        f"{number(summary['target'])} on {counted(summary['validation_examples'], 'validation pair')}{in_both}."
    )
    measured = f"On {counted(summary['examples'], 'held-out pair')} it has {_faithfulness(scores.tables['controls'])}."
    judged = [scores.effects, of_kl] if learnt else [scores.effects]
    return joined(
        chosen,
        measured,
        _against_target([effects.take([0]) for effects in judged], summary["target"], summary["metric"]),
        _beside_controls(scores.effects),
        _stability(summary),
        _needed(summary, scores.tables["edges"]),
        _areas(summary),
    )


def of_checked(scores: Result, proof: pd.DataFrame) -> str:
    summary = scores.summary
    measured = f"This circuit of {_size(summary)}, has {_faithfulness(proof)}."
    idle = summary["named_edges"] - summary["edges"]
    uncounted = f"Not counted: {counted(idle, 'edge')} on no path from an embedding to the logits." if idle else ""
    return joined(measured, uncounted, _beside_controls(scores.effects), _areas(summary))


def _size(summary: Summary) -> str:
    return f"{summary['edges']:,} of {summary['graph_edges']:,} edges, through {counted(len(summary['heads']), 'head')}"


def _faithfulness(proof: pd.DataFrame) -> str:
    own = proof.iloc[0]
    text = f"a faithfulness of {with_interval(own.faithfulness, own.low, own.high)}"
    if pd.notna(own.kl_faithfulness):
        text += f", or {number(own.kl_faithfulness, 3)} in KL"
    return f"{text}, and an accuracy of {percent(own.accuracy)}" if "accuracy" in own else text


def _against_target(measures: list[Effects], target: float, metric: str) -> str:
    """The first measure is the metric. A second is KL."""
    least = target - ROUNDING
    where = ["", ""] if len(measures) == 1 else [f" in {metric}", " in KL"]
    shown = [verdicts.judge(effects) for effects in measures]
    for each, name in zip(shown, where, strict=False):
        if each.below(least)[0]:
            return f"So it falls short of the target there{name}."
    unclear = [index for index, each in enumerate(shown) if not each.above(least)[0]]
    if not unclear:
        return "So it reaches the target there too."
    needed = [verdicts.examples_needed(measures[index], lambda shown: shown.apart_from(least)) for index in unclear]
    most = None if None in needed else max(filter(None, needed))
    name = where[unclear[0]] if len(unclear) == 1 else ""
    return f"Whether it reaches the target there{name} is unclear{would_settle(most, 'held-out pairs')}."


def _beside_controls(effects: Effects) -> str:
    """The rows are the circuit, a random one, and the complement."""
    random = number(round(effects.mean[1], 3))
    rest = number(round(effects.mean[2], 3))
    text = f"A random circuit of that size has {random}, and the model without the circuit {rest}."
    lead = effects.take([0]).less(effects.take([1]))
    if verdicts.judge(lead).above()[0] or is_one_example(effects):
        return text
    needed = verdicts.examples_needed(lead, verdicts.Shown.above)
    return f"{text} The circuit is not shown to beat the random one{would_settle(needed, 'pairs')}."


def _stability(summary: Summary) -> str:
    if not summary["stability_judged"]:
        return (
            "The validation pairs are too few to call any edge stable, or show no clear gap between clean and corrupt "
            "prompts."
        )
    stable = summary["stable_edges"]
    low = summary["edges_low"]
    high = summary["edges_high"]
    rule = f"at least {STABLE:.0%} of resamples of the validation pairs"
    if stable == summary["edges"]:
        core = f"Every edge is stable, being chosen in {rule}."
    elif stable:
        core = f"Its stable core, chosen in {rule}, has {counted(stable, 'edge')}; other pairs may not give the rest."
    else:
        core = f"No edge is stable, which takes being chosen in {rule}."
    if low == high:
        return core
    opening = "With this ranking, the" if summary["method"] == "mask" else "The"
    size = f"{opening} 95% interval of its size is {low:,} to {high:,} edges"
    return f"{core} {size}, so these pairs are too few to settle it." if high >= 2 * low else f"{core} {size}."


def _needed(summary: Summary, edges: pd.DataFrame) -> str:
    if "removed" not in edges:
        return ""
    tried = int(edges.removed_kl.notna().sum())
    which = "its" if tried == len(edges) else "its top"
    return (
        f"Removing each of {which} {counted(tried, 'edge')} alone, on {counted(summary['removal_pairs'], 'pair')}, "
        f"shows {summary['needed_edges']:,} to be needed."
    )


def _areas(summary: Summary) -> str:
    if "cmd" not in summary:
        return ""
    whose = "" if "target" in summary else "With all edges ranked by the file's scores, "
    graph = "" if summary["areas_as_in_mib"] else ", over other edges than MIB's"
    return f"{whose}CMD is {number(summary['cmd'], 2)} and CPR is {number(summary['cpr'], 3)}{graph}."

"""Find a circuit by edge attribution, and prove it by ablating everything else."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from analyses import options
from analyses.evaluator import Evaluator
from analyses.evidence import head_panels, token_table
from analyses.faithfulness import CircuitEvaluator, area_points, cmd, cpr, descending, splits_a_tie
from analyses.views.circuit import CheckedView, FoundView
from interp.data.batch import Batch
from interp.edits.circuit import Circuit, on_graph, origin, to_bytes, to_mask, to_mib, with_origin
from interp.edits.edit import BoundEdit
from interp.edits.mib import cfg_of, grouping_warnings
from interp.edits.operations import Resample
from interp.errors import InputError, require_choice, shown, whole_number
from interp.flags import Flag, at_least
from interp.measure.edges import EdgePatcher, Estimates, estimate_edges
from interp.measure.metrics import KL, LOGIT_DIFF, LOGPROB, MetricSpec
from interp.measure.sweep import sweep
from interp.models.graph import Graph
from interp.models.lens import Model
from interp.models.sites import parse
from interp.report.presenter import by_size
from interp.report.scores import CircuitScores
from interp.results import intervals

__all__ = ["Circuit", "check_circuit", "find_circuit", "main"]

MIB_FILE = "circuit-mib.json"
_EXACT_NODES = 10

_Mib = Annotated[bool, Flag(f"also write the circuit as {MIB_FILE}, in the MIB benchmark's format")]


@torch.inference_mode(False)
@options.documented
def find_circuit(
    model: Model,
    data: Batch,
    *,
    validation: Batch | None = None,
    method: Annotated[Literal["eap", "eap-ig"], Flag("how edges are ranked")] = "eap-ig",
    faithfulness: Annotated[float, Flag("that the circuit must reach", metavar="F")] = 0.9,
    steps: Annotated[int, Flag("of eap-ig's integral", metavar="N", type=at_least(1))] = 5,
    exact: Annotated[int, Flag("how many top edges are patched exactly", metavar="N", type=at_least(1))] = 30,
    mib: _Mib = False,
    metric: options.Metric = None,
    seed: options.Seed = 0,
) -> CircuitScores:
    """Rank every edge of the model, and find the fewest that do the task with all the others ablated.

    Args:
        data: Examples with corrupt prompts. They measure the circuits.
        validation: Pairs that rank the edges. By default, a random half of `data`.
        method: `"eap"` is edge attribution patching, and `"eap-ig"` adds integrated gradients.
        faithfulness: The share of the model's behaviour that the circuit must keep.
        steps: Of integration, for `"eap-ig"`.
        exact: How many of the top edges are also patched one by one.
        mib: Whether saving the result also writes the circuit in the MIB benchmark's format.

    Returns:
        `Scores` with each edge's estimated share of the gap, and the `circuit`. `tables` holds `nodes`, the
        `faithfulness` curve, and the `areas` under it that are CMD and CPR.
    """
    require_choice("method", method, ("eap", "eap-ig"))
    if not isinstance(faithfulness, Real) or not 0 < faithfulness <= 1:
        raise InputError(f"faithfulness must be above 0 and at most 1, not {shown(faithfulness)}")
    faithfulness, steps, exact = float(faithfulness), whole_number("steps", steps, 1), whole_number("exact", exact, 1)
    evaluator, graph = _prepare(model, data, metric, seed, mib)
    evaluator, validation = evaluator.held_out(validation)
    tester, ranking = CircuitEvaluator.of(evaluator, graph), replace(evaluator, batch=validation)
    if evaluator.metric.is_share_right or evaluator.metric is KL:  # no gradient, or zero on the clean prompt
        ranking = replace(ranking, metric=LOGPROB if validation.wrong is None else LOGIT_DIFF)
    stops = [1.0] if method == "eap" else [(step + 0.5) / steps for step in range(steps)]
    estimates = estimate_edges(ranking.backend, graph, validation, ranking.metric, stops)
    doubts = ranking.check_gap(estimates.clean, estimates.corrupt)
    edges, nodes = (
        _shares(ranking, graph.names, estimates.edges, estimates),
        _shares(ranking, graph.senders, estimates.senders, estimates),
    )
    ranked, scores = torch.tensor(by_size(edges).index.to_numpy()), edges.effect.to_numpy()
    edges = edges.join(_exact_edges(ranking, graph, ranked[:exact], estimates)).loc[ranked.numpy()]
    nodes = by_size(nodes.join(_exact_nodes(ranking, nodes, estimates)))
    curve, size = tester.curve(ranked, descending(scores), faithfulness)
    kept = graph.connected_top(ranked, size)
    proof, effects = tester.with_controls([graph.mask(kept)])
    circuit = with_origin((graph.names[number] for number in kept.tolist()), config=graph.config, scores=scores)
    summary = evaluator.summary(
        tester.clean,
        corrupt=float(tester.corrupt.mean()),
        method=method,
        steps=len(stops),
        ranked_by=ranking.metric.name,
        validation_examples=len(validation),
        cmd=cmd(curve, graph),
        cmd_random=cmd(curve, graph, "random"),
        cpr=cpr(curve, graph),
        cpr_random=cpr(curve, graph, "random"),
        target=faithfulness,
        top_edges=size,
        **_described(graph, circuit.heads, proof),
    )
    view = FoundView(
        tokens=token_table(evaluator), panels=head_panels(evaluator, nodes), graph=graph, ranked=ranked, size=size
    )
    warnings = [*evaluator.warnings(tester.clean), *dict.fromkeys([*tester.doubts, *doubts])]
    areas, curve = area_points(curve, graph), curve[curve.kind != "signed"]
    tables = {"nodes": nodes, "exact": edges.dropna(subset="exact"), "faithfulness": curve, "controls": proof}
    tables["areas"] = areas
    table, files = edges.reset_index(drop=True), {"circuit.json": to_bytes(circuit)}
    result = CircuitScores("Circuit", table, effects, view, summary, warnings, tables, files=files, circuit=circuit)
    return _with_mib_file(result) if mib else result


@options.documented
def check_circuit(
    model: Model,
    data: Batch,
    circuit: Circuit | str | Iterable[str],
    *,
    mib: _Mib = False,
    metric: options.Metric = None,
    seed: options.Seed = 0,
) -> CircuitScores:
    """Test a circuit that you propose, or one from a file.

    Args:
        data: Examples with corrupt prompts.
        circuit: A `Circuit`, or the names of its heads or edges.
        mib: Whether saving the result also writes the circuit in the MIB benchmark's format.

    Returns:
        `Scores` with the faithfulness of the `circuit`, of a `random` one of its size, and of its `complement`. For a
        MIB file that scores its edges, the summary also has the `cmd` and `cpr` of that ranking.
    """
    circuit = circuit if isinstance(circuit, Circuit) else Circuit(circuit)
    evaluator, graph = _prepare(model, data, metric, seed, mib)
    circuit = on_graph(circuit, graph)
    mask, tester = to_mask(circuit, graph), CircuitEvaluator.of(evaluator, graph)
    (proof, effects), warnings = tester.with_controls([mask]), [*evaluator.warnings(tester.clean), *tester.doubts]
    if not graph.connected(mask).any():
        warnings.append("No path of this circuit leads from an embedding to the logits.")
    known, areas, tables = origin(circuit), dict[str, float](), {}
    if known.file:
        warnings += known.file.warnings
    if known.file and known.scores is not None:
        areas, tables["areas"], doubts = _ranking_of_file(tester, known.scores)
        warnings += doubts
    summary = evaluator.summary(
        tester.clean, corrupt=float(tester.corrupt.mean()), **areas, **_described(graph, circuit.heads, proof)
    )
    table = proof.rename(columns={"kind": "component", "faithfulness": "effect"})
    kept = graph.numbers(graph.connected(mask))
    if known.scores is not None:
        kept = kept[descending(np.abs(known.scores[kept.numpy()]))]
    view = CheckedView(tokens=token_table(evaluator), panels=head_panels(evaluator, table), graph=graph, kept=kept)
    result = CircuitScores("Circuit", table, effects, view, summary, warnings, tables, circuit=circuit)
    return _with_mib_file(result) if mib else result


def _ranking_of_file(tester: CircuitEvaluator, scores: np.ndarray) -> tuple[dict[str, float], pd.DataFrame, list[str]]:
    """CMD and CPR, their points, and warnings. The format does not say which sign helps, and files differ."""
    graph, negated = tester.graph, tester.helpful_is_negative(scores)
    curve, warnings = tester.mib_curves(-scores if negated else scores), grouping_warnings(graph.config, saving=False)
    if negated:
        warnings.append(
            "In this file the helpful edges have negative scores, so CPR ranks the lowest first. MIB's own code ranks "
            "the highest first: negate the scores to get this CPR from it."
        )
    if splits_a_tie(-scores if negated else scores, graph):
        warnings.append(
            "Some sizes of CMD and CPR fall among edges with equal scores, of which the earliest in the model were "
            "kept. Another order may give other areas. An edge that the file leaves out scores 0."
        )
    areas = {"cmd": cmd(curve, graph), "cpr": cpr(curve, graph), "scores_negated": negated}
    return areas, area_points(curve, graph), warnings


def _with_mib_file(result: CircuitScores) -> CircuitScores:
    content, doubts = to_mib(result.circuit)
    return replace(result, files={**result.files, MIB_FILE: content}, warnings=[*result.warnings, *doubts])


def _prepare(model: Model, data: Batch, metric: MetricSpec, seed: int, mib: bool) -> tuple[Evaluator, Graph]:
    evaluator = Evaluator.of(model, data, metric, "auto", seed)
    if not evaluator.backend.weights:
        raise InputError(f"circuits need the engine, which cannot run this model: {evaluator.backend.reason}")
    data.corrupted()
    if mib:
        cfg_of(evaluator.config)  # refuses a model that the format cannot describe, before the work
    return evaluator, Graph(evaluator.config)


def _described(graph: Graph, heads: list[str], proof: pd.DataFrame) -> dict[str, object]:
    own = proof.iloc[0]
    sizes = {"graph_edges": len(graph), "edges": int(own.edges), "heads": heads}
    return sizes | {"faithfulness": own.faithfulness, "accuracy": own.get("accuracy")}


def _shares(evaluator: Evaluator, names: Sequence[str], sums: Tensor, estimates: Estimates) -> pd.DataFrame:
    gaps = (estimates.clean - estimates.corrupt).numpy()
    low, high = intervals.Means.of_sums(sums.numpy(), gaps, evaluator.numbers).bounds()
    return pd.DataFrame({"component": names, "effect": sums[0].numpy() / gaps.sum() + 0.0, "low": low, "high": high})


def _exact(evaluator: Evaluator, patched: Tensor, estimates: Estimates, rows: np.ndarray) -> pd.DataFrame:
    shares = evaluator.effects(
        list(map(str, rows)), estimates.clean - patched, gaps=estimates.clean - estimates.corrupt
    )
    return shares.table[["effect", "low", "high"]].set_axis(rows).set_axis(["exact", "exact_low", "exact_high"], axis=1)


def _exact_edges(evaluator: Evaluator, graph: Graph, top: Tensor, estimates: Estimates) -> pd.DataFrame:
    masks = [graph.full & ~graph.mask(number[None]) for number in top]
    patcher = EdgePatcher(evaluator.backend, graph, evaluator.batch, [evaluator.metric])
    patched = patcher.measure(masks, "Patching the top edges")
    return _exact(evaluator, patched[0], estimates, top.numpy())


def _exact_nodes(evaluator: Evaluator, nodes: pd.DataFrame, estimates: Estimates) -> pd.DataFrame:
    top = by_size(nodes[~nodes.component.str.endswith("embed")]).component[:_EXACT_NODES]
    corrupt = Resample(evaluator.batch.corrupted())
    trials = [[BoundEdit((part,), corrupt)] for part in parse(top, evaluator.config)]
    measured = sweep(evaluator.backend, evaluator.batch, trials, [evaluator.metric])
    return _exact(evaluator, measured.edited[0], estimates, top.index.to_numpy())


def main(argv: Sequence[str] | None = None) -> int:
    from analyses.cli.command import run  # which imports every technique

    return run("circuit", argv)


if __name__ == "__main__":
    sys.exit(main())

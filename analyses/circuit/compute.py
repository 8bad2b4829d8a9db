"""Find a circuit by edge attribution, and prove it by ablating everything else."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch

from analyses.circuit.edge_estimates import estimate, with_gradient, with_top_measured
from analyses.circuit.faithfulness import CircuitEvaluator, area_points, cmd, cpr, descending, splits_a_tie
from analyses.circuit.view import CheckedView, FoundView
from analyses.common import options
from analyses.common.evaluator import Evaluator
from analyses.common.evidence import head_panels, token_table
from analyses.common.holdout import Holdout
from interp.backends.on_engine import Engine
from interp.data.batch import Batch
from interp.data.splits import find_groups
from interp.errors import InputError, require_choice, shown, whole_number
from interp.flags import Flag, at_least
from interp.measure.metrics import MetricSpec
from interp.models.graph import Graph
from interp.models.model import AnyModel
from interp.report.scores import CircuitScores
from interp.results import verdicts
from interp.results.circuit import Circuit, on_graph, origin, to_bytes, to_mask, to_mib, with_origin
from interp.results.mib import cfg_of, grouping_warnings, has_same_graph

MIB_FILE = "circuit-mib.json"

_Mib = Annotated[bool, Flag()]


@options.exact_and_documented
def find_circuit(
    model: AnyModel,
    data: Batch,
    *,
    validation: Batch | None = None,
    group: options.Group = None,
    method: Annotated[Literal["eap", "eap-ig"], Flag()] = "eap-ig",
    faithfulness: Annotated[float, Flag(metavar="F")] = 0.9,
    steps: Annotated[int, Flag(metavar="N", type=at_least(1))] = 5,
    exact: Annotated[int, Flag(metavar="N", type=at_least(1))] = 30,
    mib: _Mib = False,
    metric: options.Metric = None,
    seed: options.Seed = 0,
) -> CircuitScores:
    """Rank every edge of the model, and find the fewest that do the task with all the others ablated.

    Args:
        data: Examples with corrupt prompts. They measure the circuit.
        validation: Pairs that rank the edges and choose how many to keep. By default, a random half of `data`.
        method: `"eap"` is edge attribution patching, and `"eap-ig"` adds integrated gradients.
        faithfulness: The share of the model's behaviour that the circuit must keep on the validation pairs.
        steps: Of integration, for `"eap-ig"`.
        exact: How many of the top edges are also patched one by one.
        mib: Also save the circuit as `circuit-mib.json`, in the MIB benchmark's format.

    Returns:
        `Scores` with each edge's estimated share of the gap, and the `circuit`. `tables` holds `nodes`, the `search`
        on the validation pairs, the `faithfulness` curve on the others, and the `areas` under it that are CMD and CPR.
    """
    require_choice("method", method, ("eap", "eap-ig"))
    if not isinstance(faithfulness, Real) or not 0 < faithfulness <= 1:
        raise InputError(f"faithfulness must be above 0 and at most 1, not {shown(faithfulness)}")
    target = float(faithfulness)
    steps = whole_number("steps", steps, 1)
    exact = whole_number("exact", exact, 1)
    stops = [1.0] if method == "eap" else [(step + 0.5) / steps for step in range(steps)]
    evaluator, graph = _prepare(model, data, metric, seed, mib)
    holdout = Holdout.of(evaluator, validation, group)
    tester = CircuitEvaluator.of(holdout.reporting, graph)
    search = _Search.of(holdout.choosing, graph, stops, target)
    edges, nodes = with_top_measured(with_gradient(holdout.reporting), graph, search.edges, search.nodes, exact)
    result = _found(holdout, tester, replace(search, edges=edges, nodes=nodes), method=method, steps=len(stops))
    return _with_mib_file(result) if mib else result


@dataclass(frozen=True, eq=False)
class _Search:
    """All that is chosen, on the validation pairs."""

    edges: pd.DataFrame
    """In rank order, with their numbers as the index."""
    nodes: pd.DataFrame
    ranked_by: str
    target: float
    tried: pd.DataFrame
    size: int
    warnings: list[str]

    @classmethod
    def of(cls, evaluator: Evaluator, graph: Graph, stops: Sequence[float], target: float) -> "_Search":
        chooser = CircuitEvaluator.of(evaluator, graph)
        ranking = with_gradient(evaluator)
        edges, nodes = estimate(ranking, graph, stops)
        tried, size = chooser.search(torch.tensor(edges.index.to_numpy()), target)
        warnings = [f"On the validation pairs, {text}" for text in chooser.warnings]
        return cls(edges, nodes, ranking.metric.name, target, tried, size, warnings)


def _found(holdout: Holdout, tester: CircuitEvaluator, search: _Search, **settings: object) -> CircuitScores:
    """The circuit that was chosen, measured on the pairs that chose nothing."""
    evaluator = holdout.reporting
    graph = tester.graph
    ranked = torch.tensor(search.edges.index.to_numpy())
    scores = search.edges.effect.sort_index().to_numpy()
    curve = tester.curve(ranked, descending(scores), search.size)
    kept = graph.connected_top(ranked, search.size)
    proof, effects = tester.with_controls([graph.mask(kept)])
    circuit = with_origin((graph.names[number] for number in kept.tolist()), config=graph.config, scores=scores)
    summary = evaluator.summary(
        tester.clean,
        corrupt=float(tester.corrupt.mean()),
        **settings,
        ranked_by=search.ranked_by,
        validation_examples=len(holdout.choosing.batch),
        **holdout.split.summary(),
        cmd=cmd(curve, graph),
        cmd_random=cmd(curve, graph, "random"),
        cpr=cpr(curve, graph),
        cpr_random=cpr(curve, graph, "random"),
        areas_as_in_mib=has_same_graph(graph.config),
        target=search.target,
        top_edges=search.size,
        validation_faithfulness=float(search.tried.set_index("edges").faithfulness[search.size]),
        **_described(graph, circuit.heads, proof),
    )
    panels = head_panels(evaluator, search.nodes)
    view = FoundView(tokens=token_table(evaluator), panels=panels, graph=graph, ranked=ranked, size=search.size)
    warnings = [*holdout.split.warnings, *evaluator.warnings(tester.clean), *(tester.warnings or search.warnings)]
    tables = {
        "nodes": search.nodes,
        "exact": search.edges.dropna(subset="measured"),
        "search": search.tried,
        "faithfulness": curve[curve.kind != "signed"],
        "controls": proof,
        "areas": area_points(curve, graph),
    }
    table = search.edges.reset_index(drop=True)
    files = {"circuit.json": to_bytes(circuit)}
    return CircuitScores("Circuit", table, effects, view, summary, warnings, tables, files=files, circuit=circuit)


@options.exact_and_documented
def check_circuit(
    model: AnyModel,
    data: Batch,
    circuit: Circuit | str | Iterable[str],
    *,
    group: options.Group = None,
    mib: _Mib = False,
    metric: options.Metric = None,
    seed: options.Seed = 0,
) -> CircuitScores:
    """Test a circuit that you propose, or one from a file.

    Args:
        data: Examples with corrupt prompts.
        circuit: A `Circuit`, or the names of its heads or edges.
        group: A column whose rows stay together in the halves that tell which sign of a MIB file's scores helps.
        mib: Also save the circuit as `circuit-mib.json`, in the MIB benchmark's format.

    Returns:
        `Scores` with the faithfulness of the `circuit`, of a `random` one of its size, and of its `complement`. For a
        MIB file that scores its edges, the summary also has the `cmd` and `cpr` of that ranking.
    """
    circuit = circuit if isinstance(circuit, Circuit) else Circuit(circuit)
    evaluator, graph = _prepare(model, data, metric, seed, mib)
    circuit = on_graph(circuit, graph)
    mask = to_mask(circuit, graph)
    tester = CircuitEvaluator.of(evaluator, graph)
    proof, effects = tester.with_controls([mask])
    warnings = [*evaluator.warnings(tester.clean), *tester.warnings]
    if not graph.connected(mask).any():
        warnings.append("No path of this circuit leads from an embedding to the logits.")
    known = origin(circuit)
    areas: dict[str, object] = {}
    tables = {}
    if known.file:
        warnings += known.file.warnings
    if known.file and known.scores is not None:
        areas, tables["areas"], of_ranking = _ranking_of_file(tester, known.scores, group)
        warnings += of_ranking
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


def _ranking_of_file(
    tester: CircuitEvaluator, scores: np.ndarray, group: str | None
) -> tuple[dict[str, object], pd.DataFrame, list[str]]:
    """CMD and CPR, their points, and warnings."""
    graph = tester.graph
    negated, warnings = _helpful_is_negative(tester, scores, group)
    curve = tester.mib_curves(-scores if negated else scores)
    warnings += grouping_warnings(graph.config, saving=False)
    if splits_a_tie(-scores if negated else scores, graph):
        warnings.append(
            "Some sizes of CMD and CPR fall among edges with equal scores, of which the earliest in the model were "
            "kept. Another order may give other areas. An edge that the file leaves out scores 0."
        )
    areas: dict[str, object] = {
        "cmd": cmd(curve, graph),
        "cpr": cpr(curve, graph),
        "areas_as_in_mib": has_same_graph(graph.config),
        "scores_negated": negated,
    }
    return areas, area_points(curve, graph), warnings


def _helpful_is_negative(tester: CircuitEvaluator, scores: np.ndarray, group: str | None) -> tuple[bool, list[str]]:
    """The format does not say which sign helps, and files differ.

    MIB's sign stands unless each half of the pairs shows the opposite by itself, so no pair chooses its own ranking.
    """
    if scores.min() >= 0 or scores.max() <= 0:  # no sign to go by, as with a mask's weights or log-probabilities
        return False, []
    lead = tester.lead_of_negative_edges(scores)
    groups = find_groups([tester.evaluator.batch], group)
    if groups.count > 1:
        half = groups.half(tester.evaluator.seed)
        if all(verdicts.judge(lead.among(rows)).above()[0] for rows in (half, ~half)):
            return True, [
                "In this file the helpful edges have negative scores, so CPR ranks the lowest first. MIB's own code "
                "ranks the highest first: negate the scores to get this CPR from it."
            ]
    if lead.mean[0] <= 0:
        return False, []
    return False, [
        "The helpful edges of this file may have negative scores, but these pairs do not show it. CPR ranks the "
        "highest first, as MIB does. If that is the wrong way, negate the scores, or give more pairs."
    ]


def _with_mib_file(result: CircuitScores) -> CircuitScores:
    content, warnings = to_mib(result.circuit)
    return replace(result, files={**result.files, MIB_FILE: content}, warnings=[*result.warnings, *warnings])


def _prepare(model: AnyModel, data: Batch, metric: MetricSpec, seed: int, mib: bool) -> tuple[Evaluator, Graph]:
    evaluator = Evaluator.of(model, data, metric, "auto", seed)
    if not isinstance(evaluator.backend, Engine):
        raise InputError(f"circuits need the engine, which cannot run this model: {evaluator.backend.reason}")
    data.corrupted()
    evaluator.batch.check_equal_pairs("a circuit")
    if mib:
        cfg_of(evaluator.config)  # refuses a model that the format cannot describe, before the work
    return evaluator, Graph(evaluator.config)


def _described(graph: Graph, heads: list[str], proof: pd.DataFrame) -> dict[str, object]:
    own = proof.iloc[0]
    sizes = {"graph_edges": len(graph), "edges": int(own.edges), "heads": heads}
    return sizes | {"faithfulness": own.faithfulness, "accuracy": own.get("accuracy")}

"""Find a circuit by edge attribution or learnt masks, and prove it by ablating everything else."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch

from analyses.circuit.edge_estimates import estimate, with_gradient, with_top_measured
from analyses.circuit.edge_ranking import sizes_to_train
from analyses.circuit.faithfulness import CircuitEvaluator, area_points, cmd, cpr, descending, splits_a_tie
from analyses.circuit.removal import removals
from analyses.circuit.size_search import SizeSearch
from analyses.circuit.stability import RESAMPLES, Stability, resample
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
from interp.progress import Stages, in_stages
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
    method: Annotated[Literal["eap", "eap-ig", "mask"], Flag()] = "eap-ig",
    faithfulness: Annotated[float, Flag(metavar="F")] = 0.9,
    steps: Annotated[int, Flag(metavar="N", type=at_least(1))] = 5,
    mask_steps: Annotated[int, Flag(metavar="N", type=at_least(1))] = 200,
    exact: Annotated[int, Flag(metavar="N", type=at_least(1))] = 30,
    removal_pairs: Annotated[int, Flag(metavar="N", type=at_least(0))] = 32,
    mib: _Mib = False,
    metric: options.Metric = None,
    seed: options.Seed = 0,
) -> CircuitScores:
    """Rank every edge of the model, and find the fewest that do the task with all the others ablated.

    Args:
        data: Examples with corrupt prompts. They measure the circuit.
        validation: Pairs that rank the edges and choose how many to keep. By default, a random half of `data`.
        method: `"eap"` is edge attribution patching, and `"eap-ig"` adds integrated gradients. `"mask"` goes on to
            learn a score for each edge, which takes longer and gives a much smaller circuit.
        faithfulness: The share of the model's behaviour that the circuit must keep on the validation pairs.
        steps: Of integration, for `"eap-ig"` and `"mask"`.
        mask_steps: Of training, for `"mask"`.
        exact: How many of the top edges are also patched one by one, in the whole model.
        removal_pairs: On how many held-out pairs each edge is removed from the circuit. 0 removes none.
        mib: Also save the circuit as `circuit-mib.json`, in the MIB benchmark's format.

    Returns:
        `Scores` with each edge's estimated share of the gap, and the `circuit`. `tables` holds the circuit's `edges`,
        with which are stable and which needed; `nodes`; the `search` on the validation pairs; the `faithfulness` curve
        on the others; and the `areas` under it that are CMD and CPR.
    """
    require_choice("method", method, ("eap", "eap-ig", "mask"))
    if not isinstance(faithfulness, Real) or not 0 < faithfulness <= 1:
        raise InputError(f"faithfulness must be above 0 and at most 1, not {shown(faithfulness)}")
    steps = whole_number("steps", steps, 1)
    mask_steps = whole_number("mask_steps", mask_steps, 1)
    settings = _Settings(
        method=method,
        target=float(faithfulness),
        steps=1 if method == "eap" else steps,
        mask_steps=mask_steps if method == "mask" else 0,
        exact=whole_number("exact", exact, 1),
        removal_pairs=whole_number("removal_pairs", removal_pairs, 0),
    )
    evaluator, graph = prepare(model, data, metric, seed, mib)
    holdout = Holdout.of(evaluator, validation, group)
    tester = CircuitEvaluator.of(holdout.reporting, graph)
    with in_stages("Finding a circuit", settings.times) as stages:
        choice = _choose(holdout.choosing, graph, settings, stages)
        result = _found(holdout, tester, choice, settings, stages)
    return _with_mib_file(result) if mib else result


@dataclass(frozen=True)
class _Settings:
    method: str
    target: float
    steps: int
    mask_steps: int
    exact: int
    removal_pairs: int

    @property
    def stops(self) -> list[float]:
        return [1.0] if self.method == "eap" else [(step + 0.5) / self.steps for step in range(self.steps)]

    @property
    def times(self) -> dict[str, float]:
        """About how long each stage takes, relative to the others."""
        return {
            "estimates": 5 + 6 * self.steps,
            "masks": 0.4 * self.mask_steps,
            "search": 20,
            "stability": 6,
            "exact": self.exact,
            "curve": 50,
            "removal": self.removal_pairs,
        }


@dataclass(frozen=True, eq=False)
class _Choice:
    """All that is chosen, on the validation pairs."""

    edges: pd.DataFrame
    """In rank order, with their numbers as the index."""
    nodes: pd.DataFrame
    scores: np.ndarray
    """What ranks the edges by its size, and for CPR by its sign too."""
    ranked_by: str
    tried: pd.DataFrame
    size: int
    stability: Stability
    warnings: list[str]


def _choose(evaluator: Evaluator, graph: Graph, settings: _Settings, stages: Stages) -> _Choice:
    chooser = CircuitEvaluator.of(evaluator, graph)
    stages.begin("estimates")
    estimated = estimate(with_gradient(evaluator), graph, settings.stops)
    ranking = estimated.ranking
    edges = estimated.edges
    learnt = settings.method == "mask"
    if learnt:
        stages.begin("search", 0.2)
        size = SizeSearch(chooser, ranking.order(), settings.target, learnt).coarse().rough_size
        trained = sizes_to_train(size)
        stages.begin("masks")
        ranking = ranking.with_masks(evaluator, graph, trained, settings.mask_steps)
        edges = edges.assign(score=ranking.scores())

    stages.begin("search", 0.8 if learnt else 1, bars=4)
    search = SizeSearch(chooser, ranking.order(), settings.target, learnt)
    if learnt:
        search = search.in_small_steps(min(trained))
    search = search.finished()
    stages.begin("stability")
    stability = resample(ranking, search, estimated.gaps)
    return _Choice(
        edges=edges.assign(chosen=stability.chosen).iloc[search.ranked.numpy()],
        nodes=estimated.nodes,
        scores=edges["score" if learnt else "effect"].to_numpy(),
        ranked_by="kl" if learnt else with_gradient(evaluator).metric.name,
        tried=search.table,
        size=search.size,
        stability=stability,
        warnings=[f"On the validation pairs, {text}" for text in chooser.warnings],
    )


def _found(
    holdout: Holdout, tester: CircuitEvaluator, choice: _Choice, settings: _Settings, stages: Stages
) -> CircuitScores:
    """The circuit that was chosen, measured on the pairs that chose nothing."""
    evaluator = holdout.reporting
    graph = tester.graph
    ranked = torch.tensor(choice.edges.index.to_numpy())
    kept = graph.connected_top(ranked, choice.size)
    stages.begin("exact")
    edges, nodes = with_top_measured(with_gradient(evaluator), graph, choice.edges, choice.nodes, settings.exact)
    stages.begin("curve")
    curve = tester.curve(ranked, descending(choice.scores), choice.size)
    proof = tester.with_controls([graph.mask(kept)])
    stages.begin("removal")
    own = _edges_of_circuit(tester, choice, kept, settings.removal_pairs)

    circuit = with_origin(own.component, config=graph.config, scores=choice.scores)
    summary = evaluator.summary(
        tester.clean,
        corrupt=float(tester.corrupt.mean()),
        **_settings_summary(settings, choice, len(evaluator.batch)),
        validation_examples=len(holdout.choosing.batch),
        **holdout.split.summary(),
        cmd=cmd(curve, graph),
        cmd_random=cmd(curve, graph, "random"),
        cpr=cpr(curve, graph),
        cpr_random=cpr(curve, graph, "random"),
        areas_as_in_mib=has_same_graph(graph.config),
        **_described(graph, circuit.heads, proof.table),
        **_stability_summary(choice.stability, own),
    )
    panels = head_panels(evaluator, nodes)
    view = FoundView(tokens=token_table(evaluator), panels=panels, graph=graph, ranked=ranked, of_kl=proof.of_kl)
    warnings = [*holdout.split.warnings, *evaluator.warnings(tester.clean), *(tester.warnings or choice.warnings)]
    tables = {
        "edges": own,
        "nodes": nodes,
        "exact": edges.dropna(subset="measured"),
        "search": choice.tried,
        "faithfulness": curve[curve.kind != "signed"],
        "controls": proof.table.drop(columns="top_edges"),
        "areas": area_points(curve, graph),
    }
    table = edges.reset_index(drop=True)
    order = list(table.component) if settings.method == "mask" else None
    files = {"circuit.json": to_bytes(circuit)}
    return CircuitScores(
        "Circuit", table, proof.effects, view, summary, warnings, tables, order, files=files, circuit=circuit
    )


def _edges_of_circuit(tester: CircuitEvaluator, choice: _Choice, kept: torch.Tensor, pairs: int) -> pd.DataFrame:
    numbers = kept.numpy()
    table = choice.edges.loc[numbers, ["component", "effect", "chosen"]].rename(columns={"effect": "estimate"})
    table["stable"] = choice.stability.stable[numbers]
    if pairs and len(kept):
        table = table.join(removals(tester, kept, pairs))
        table["needed"] = table.needed.eq(True)
    return table.reset_index(drop=True)


def _settings_summary(settings: _Settings, choice: _Choice, held_out: int) -> dict[str, object]:
    return {
        "method": settings.method,
        "steps": settings.steps,
        **({"mask_steps": settings.mask_steps} if settings.mask_steps else {}),
        "removal_pairs": min(settings.removal_pairs, held_out),
        "ranked_by": choice.ranked_by,
        "target": settings.target,
        "top_edges": choice.size,
        "validation_faithfulness": float(choice.tried.set_index("top_edges").faithfulness[choice.size]),
    }


def _stability_summary(stability: Stability, edges: pd.DataFrame) -> dict[str, object]:
    return {
        "resamples": RESAMPLES,
        "edges_low": stability.edges_low,
        "edges_high": stability.edges_high,
        "stability_judged": stability.judged,
        "stable_edges": int(edges.stable.sum()),
        "needed_edges": int(edges.needed.sum()) if "needed" in edges else None,
    }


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
    evaluator, graph = prepare(model, data, metric, seed, mib)
    circuit = on_graph(circuit, graph)
    mask = to_mask(circuit, graph)
    tester = CircuitEvaluator.of(evaluator, graph)
    measured = tester.with_controls([mask])
    proof = measured.table.drop(columns="top_edges")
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
    sizes = {"named_edges": int(mask.sum()), **_described(graph, circuit.heads, proof)}
    summary = evaluator.summary(tester.clean, corrupt=float(tester.corrupt.mean()), **areas, **sizes)
    table = proof.rename(columns={"kind": "component", "faithfulness": "effect"})
    kept = graph.numbers(graph.connected(mask))
    if known.scores is not None:
        kept = kept[descending(np.abs(known.scores[kept.numpy()]))]
    view = CheckedView(tokens=token_table(evaluator), panels=head_panels(evaluator, table), graph=graph, kept=kept)
    result = CircuitScores("Circuit", table, measured.effects, view, summary, warnings, tables, circuit=circuit)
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


def prepare(model: AnyModel, data: Batch, metric: MetricSpec, seed: int, mib: bool) -> tuple[Evaluator, Graph]:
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
    measures = {name: own.get(name) for name in ("faithfulness", "accuracy", "kl", "kl_faithfulness")}
    return sizes | measures

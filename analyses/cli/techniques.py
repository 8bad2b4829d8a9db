"""For each technique, how its command gets its examples and calls its function."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from analyses.ablate import ablate
from analyses.attention import attention
from analyses.attribute import attribute
from analyses.circuit import Circuit, check_circuit, find_circuit
from analyses.cli.opened import OpenedModel
from analyses.features import features
from analyses.knockout import knockout
from analyses.patch import patch
from analyses.probe import probe
from analyses.pruning import prune_heads
from analyses.report import report
from analyses.report.compute import all_results
from analyses.steer import steer
from analyses.trace import trace
from analyses.weights import weights
from interp.edits.sae import load_sae
from interp.errors import InputError
from interp.flags import Flag, passed_to
from interp.measure.metrics import OF_PAIRS
from interp.models.sites import split_names
from interp.report.scores import Scores

Results = dict[str, Scores]
"""By the name of their files. The main one is `scores`."""

_CIRCUIT_PAIRS, _PROBED = 100, 200


@dataclass(frozen=True)
class Technique:
    about: str
    function: Callable[..., object]
    """Its parameters that have a `Flag` are flags of the command."""
    command: Callable[..., Results]
    """Takes the opened model, the command line, and the flags that it declares itself."""
    tables: str = ""
    """The names of the further tables that it may write."""
    results: str = ""
    """The names of the further results that it may write."""


def _ablate(
    opened: OpenedModel,
    given: Namespace,
    prune: Annotated[bool, Flag("also remove the components jointly, the least needed first")] = False,
    keep_together: Annotated[
        str | None, Flag("for --prune: rows with one value of this column are held out together", metavar="COLUMN")
    ] = None,
) -> Results:
    pairs = given.metric in OF_PAIRS
    data, reference = opened.data(pairs=pairs), opened.data(given.reference) if given.reference else None
    results = {"scores": ablate(opened.model, data, **passed_to(ablate, given, reference=reference))}
    if prune:
        names = given.components
        if given.groups:
            names = list(dict.fromkeys(name for members in given.groups for name in split_names(members)))
        validation = None if keep_together else opened.validation(pairs)
        chosen = passed_to(prune_heads, given, reference=reference, heads=names, group=keep_together)
        results["pruning"] = prune_heads(opened.model, data, validation=validation, **chosen)
    return results


def _patch(opened: OpenedModel, given: Namespace) -> Results:
    return {"scores": patch(opened.model, opened.data(pairs=True), **passed_to(patch, given))}


def _knockout(opened: OpenedModel, given: Namespace) -> Results:
    data = opened.data(pairs=given.metric in OF_PAIRS)
    return {"scores": knockout(opened.model, data, **passed_to(knockout, given))}


def _trace(opened: OpenedModel, given: Namespace) -> Results:
    return {"scores": trace(opened.model, opened.data(pairs=given.metric in OF_PAIRS), **passed_to(trace, given))}


def _attribute(opened: OpenedModel, given: Namespace) -> Results:
    if given.metric not in (None, "logit_diff"):
        raise InputError(f"attribution splits the logit difference; {given.metric} is not a sum of parts")
    return {"scores": attribute(opened.model, opened.pairs_if_any(), **passed_to(attribute, given))}


def _attention(
    opened: OpenedModel,
    given: Namespace,
    text: Annotated[
        list[str] | None, Flag("a prompt, in place of --data; the model's continuation is shown too", action="append")
    ] = None,
) -> Results:
    if text and given.data:
        raise InputError("give --text or --data, not both")
    classes = {}
    for item in given.tokens or ():
        name, _, members = item.partition("=")
        if not name or not members:
            raise InputError(f"--tokens takes NAME=TOKEN,TOKEN, not {item!r}")
        classes[name] = [member or "," for member in members.split(",")]
    data, chosen = text or opened.data(pairs=given.metric in OF_PAIRS), passed_to(attention, given, tokens=classes)
    return {"scores": attention(opened.model, data, bos=given.bos, **chosen)}


def _weights(opened: OpenedModel, given: Namespace) -> Results:
    return {"scores": weights(opened.model, opened.data() if given.data else None, **passed_to(weights, given))}


def _circuit(
    opened: OpenedModel,
    given: Namespace,
    test: Annotated[
        Path | None, Flag("measure this circuit, and search for none", metavar="CIRCUIT.json", type=Path)
    ] = None,
) -> Results:
    if given.executor == "hooks":
        raise InputError("circuits need the engine; leave out --executor hooks")
    if test:
        circuit, data = Circuit.load(test), opened.data(pairs=True, examples=_CIRCUIT_PAIRS)
        return {"scores": check_circuit(opened.model, data, circuit, **passed_to(check_circuit, given))}
    data = opened.data(pairs=True, examples=(5 if opened.task else 2) * _CIRCUIT_PAIRS)
    validation = None if given.group else opened.validation(True, 5 * _CIRCUIT_PAIRS)
    return {"scores": find_circuit(opened.model, data, validation=validation, **passed_to(find_circuit, given))}


def _probe(opened: OpenedModel, given: Namespace) -> Results:
    data = opened.data(pairs=given.metric in OF_PAIRS, examples=None if opened.task else _PROBED)
    return {"scores": probe(opened.model, data, **passed_to(probe, given))}


def _steer(opened: OpenedModel, given: Namespace) -> Results:
    data, validation = opened.data(pairs=True, examples=_PROBED), None if given.group else opened.validation(True, 1000)
    reference = opened.data(given.reference) if given.reference else opened.task and opened.task.data("train", 100)
    return {"scores": steer(opened.model, data, validation=validation, **passed_to(steer, given, reference=reference))}


def _features(
    opened: OpenedModel,
    given: Namespace,
    centre: Annotated[
        bool | None,
        Flag("whether the SAE was trained on a centred stream; default: its config says", action=BooleanOptionalAction),
    ] = None,
) -> Results:
    sae, data = load_sae(given.sae, opened.model, centre=centre), opened.data(pairs=given.metric in OF_PAIRS)
    return {"scores": features(opened.model, data, **passed_to(features, given, sae=sae))}


def _report(opened: OpenedModel, given: Namespace) -> Results:
    data = opened.data(pairs=given.metric in OF_PAIRS)
    pairs = opened.pairs_if_any() if opened.task and data.metric == "accuracy" else None
    return all_results(opened.model, data, pairs, **passed_to(report, given))


TECHNIQUES = {
    "ablate": Technique(
        "Remove heads, MLPs or neurons, and measure what the model loses.",
        ablate,
        _ablate,
        "classes estimates top-examples promoted",
    ),
    "patch": Technique(
        "Move activations between clean and corrupt prompts, and measure the change.",
        patch,
        _patch,
        "estimates top-examples promoted",
    ),
    "knockout": Technique("Cut attention from some positions to others, layer by layer.", knockout, _knockout),
    "trace": Technique("Put noise on the subject, and find the activations that restore the answer.", trace, _trace),
    "attribute": Technique(
        "Split the logit difference among the components that write to it directly.",
        attribute,
        _attribute,
        "lens neurons",
    ),
    "attention": Technique(
        "Draw attention patterns, and score what each head attends to.", attention, _attention, "head-scores"
    ),
    "weights": Technique(
        "Read QK and OV circuits, copying and composition from the weights alone.", weights, _weights, "composition"
    ),
    "circuit": Technique(
        "Find the edges that do a task, and prove it by ablating all the others.",
        find_circuit,
        _circuit,
        "nodes exact search faithfulness controls",
    ),
    "probe": Technique(
        "Find where a label can be read by a linear probe, and whether the model uses it.", probe, _probe, "probes"
    ),
    "steer": Technique(
        "Find a direction whose swap changes the answer, and steer the model with it.",
        steer,
        _steer,
        "interchange strengths generations cost",
    ),
    "features": Technique(
        "Rank a sparse autoencoder's features, and measure the top ones by removing them.",
        features,
        _features,
        "estimates top-examples promoted",
    ),
    "report": Technique(
        "Ablation, patching, attribution and attention of a model on one page.",
        report,
        _report,
        "classes lens neurons head-scores",
        "attribution patching path-patching attention",
    ),
}

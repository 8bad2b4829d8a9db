"""Sorting a list: which heads are needed, where they look, and which write the answer."""

import torch

from analyses.ablate import ablate
from analyses.attribute import attribute
from analyses.studies.claims import claims_section
from analyses.studies.common import accuracy_section, analysis_section
from analyses.studies.lab import Lab
from analyses.studies.routes import Route, route_evidence, routes_section
from interp.data.batch import Batch
from interp.models.tokens import PAD, lengths
from interp.report.section import Section
from tasks.sort import VALUES, Sort

_MEANINGS = (
    "Each route starts at the queries that write the answer. Next value: to the list's copies of the value that is "
    "due. Value just written: to the list's copies of the query's own value. Repeats written: to earlier copies of it "
    "in the answer."
)
_CLAIMS = {
    "next value": "a head looks in the list for the value that is due",
    "value just written": "a head looks in the list for the value just written",
    "repeats written": "a head looks back at the repeats already written",
}


def study(lab: Lab) -> list[Section]:
    runs = {seed: lab.train("sort", seed) for seed in lab.seeds}
    run = runs[lab.seeds[0]]
    test = run.task.data("test", lab.examples(1000))
    pairs = run.task.pairs("test", lab.examples(500))
    return [
        accuracy_section(lab, runs, 10_000),
        claims_section(runs.values(), lambda each: route_evidence(each, test, sort_routes(test), _CLAIMS)),
        analysis_section(
            "Each head and MLP ablated", "ablation", run, lambda: ablate(run.model, test, components="all")
        ),
        routes_section(run, test, sort_routes(test), _MEANINGS),
        analysis_section("Who writes the answer", "attribution", run, lambda: attribute(run.model, pairs)),
    ]


def sort_routes(batch: Batch) -> dict[str, Route]:
    """Those that these lists have: without a repeated value there is no repeat to count."""
    feed = batch.feed(Sort().config())
    tokens = feed.tokens
    places = torch.arange(feed.tokens.shape[1])
    in_list = places < lengths(batch.prompts)[:, None] - 1
    in_answer = ~in_list & (tokens != PAD) & (tokens < VALUES)
    due = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=PAD).masked_fill(in_list, PAD)
    same = in_answer[:, :, None] & (tokens[:, :, None] == tokens[:, None])
    routes = {
        "next value": in_list[:, None] & (due[:, :, None] == tokens[:, None]),
        "value just written": same & in_list[:, None],
        "repeats written": same & in_answer[:, None] & (places < places[:, None]),
    }
    return {name: route for name, route in routes.items() if route.any()}

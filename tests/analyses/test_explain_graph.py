"""One prompt's graph: a path that is wired in, the removals, Neuronpedia's JSON, and the drawing."""

import json
import re
from contextlib import nullcontext
from dataclasses import replace

import browsing
import numpy as np
import pandas as pd
import pytest
import torch
from models import SMALL, random_batch, random_state
from pretend_gpu import pretend_gpu

from analyses.common.evaluator import Evaluator
from analyses.explain import Explanation, explain
from analyses.explain.graph import neuron_graph
from analyses.explain.graph.removal import _random_like
from analyses.measure import measure
from interp import Batch, Config, Edit, InputError, Report, Zero
from interp.backends.build import build
from interp.edits.edit import BoundEdit
from interp.measure.neuron_edges import Neuron
from interp.measure.sweep import sweep
from interp.models.sites import Component, Site, sites
from interp.models.weight_names import shapes

WIRED_EXAMPLE = Batch.from_tokens([[0, 3, 1, 2]], [5])


def wired():
    """Token 3 turns on L0N2. A head copies that from position 1 to 3, which turns on L1N4, which says token 5.

    The stream holds the token, its place, the three steps, and what the other neurons write, which nothing reads.
    """
    config = Config(8, 4, 16, 2, 1, 4, d_mlp=6, normalization_type=None)
    basis = torch.eye(16)
    token, place, (found, copied, said, junk) = basis[:8], basis[8:12], basis[12:]
    state = {name: torch.zeros(shape) for name, shape in shapes(config).items()}
    state |= {"embed.W_E": token, "pos_embed.W_pos": place}
    state["unembed.W_U"][:, 5] = said
    for layer, neuron, reads, writes in [(0, 2, 2 * token[3], found), (1, 4, 3 * copied, said)]:
        mlp = f"blocks.{layer}.mlp"
        state[f"{mlp}.W_in"][:8] = 5
        state[f"{mlp}.W_out"][:] = junk
        state[f"{mlp}.W_in"][:, neuron] = reads
        state[f"{mlp}.W_out"][neuron] = writes
    state["blocks.1.attn.W_Q"][0] = 500 * place.T.roll(2, 1)  # each position looks two back
    state["blocks.1.attn.W_K"][0] = place.T
    state["blocks.1.attn.W_V"][0, :, 0] = found
    state["blocks.1.attn.W_O"][0, 0] = copied
    return build(config, state)


def graph_of(model, example, executor="auto"):
    """With every neuron measured at every position."""
    evaluator = Evaluator.of(model, example, None, executor, 0)
    config, feed = evaluator.config, evaluator.backend.feed(evaluator.batch)
    places = [
        (Component(site, neuron=index), position)
        for site in sites(config, "neurons")
        for position in range(feed.side(site.on_source).shape[1])
        for index in range(config.d_mlp)
    ]
    trials = [[BoundEdit((part,), Zero(), (position,))] for part, position in places]
    measured = sweep(evaluator.backend, evaluator.batch, trials, [evaluator.metric])
    neurons = pd.DataFrame([(str(part), position) for part, position in places], columns=["component", "position"])
    return neuron_graph(evaluator, neurons.assign(effect=(measured.clean - measured.edited[0])[:, 0].numpy()))


def random_graph(answer=1, **fields):
    config = Config(**SMALL | fields)
    model = build(config, random_state(config))
    example = random_batch(config, ragged=False, answer=answer)[0]
    return model, example, graph_of(model, example)


def test_the_graph_is_the_path_that_was_wired_in():
    graph = explain(wired(), WIRED_EXAMPLE).graph
    assert set(graph.nodes.node) == {"embed at 1", "L0N2 at 1", "L1N4 at 3", "answer"}
    weights = {(edge.source, edge.target): edge.weight for edge in graph.edges.itertuples()}
    path = {("embed at 1", "L0N2 at 1"): 2, ("L0N2 at 1", "L1N4 at 3"): 6, ("L1N4 at 3", "answer"): 6 * 7 / 8}
    assert weights == pytest.approx(path)
    whole = float(torch.tensor([6.0, *[0] * 7]).softmax(0)[0])
    assert graph.removal.probability.tolist() == pytest.approx([whole, 1 / 8, *[whole] * 5])
    assert graph.removal.neurons.tolist() == [0, *[2] * 6]
    assert "2 supporting neurons takes the answer's probability from 0.983 to 0.125" in graph.finding


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"architecture": "encoder-decoder", "n_encoder_layers": 2, "summary": True, "answer": 3},
        {"architecture": "classifier", "d_vocab_out": 3, "pooling": "min"},
    ],
)
def test_the_tables_add_up_and_the_removal_is_what_hooks_measure(fields):
    model, example, graph = random_graph(**fields)
    targets = graph.nodes[graph.nodes.kind != "embedding"].set_index("node")
    incoming = graph.edges.groupby("target").weight.sum().reindex(targets.index, fill_value=0)
    assert (incoming + targets.bias + targets.left_out).tolist() == pytest.approx(targets.input.tolist(), abs=1e-4)
    assert {*graph.edges.source, *graph.edges.target} <= set(graph.nodes.node)

    supporting = targets[targets.effect > 0]
    edits = [Edit(node.component, Zero(), node.position) for node in supporting.itertuples()]
    removal = graph.removal.set_index("removed")
    for metric in ("logprob", "logit_diff"):
        scores = measure(model, example, {"all": edits}, metric=metric, executor="hooks")
        assert removal[metric].nothing - removal[metric].supporting == pytest.approx(scores["all"], abs=1e-4)
    if not fields:
        assert targets.input["answer"] == pytest.approx(removal.logit_diff.nothing, abs=1e-4)
    follows_neuronpedias_rules(json.loads(graph.files["graph.json"]), graph)


def test_a_long_prompts_graph_has_the_measured_effects_draws_few_embeddings_and_loads_whole(family, tmp_path):
    why = explain(family("llama").model, "When Mary and John went to the store, " * 3 + "John gave", screen=3)
    nodes = why.graph.nodes
    for kind, part in (("neuron", why.neurons), ("embedding", why.tokens)):
        measured = part.to_frame()
        keys = ["component", "position"] if kind == "neuron" else ["position"]
        both = nodes[nodes.kind == kind].dropna(subset="effect").merge(measured, "left", keys)
        assert len(both) > 2 and both.effect_x.equals(both.effect_y)
    drawn = why.graph.views[0]
    assert (drawn.nodes.kind == "embedding").sum() <= 20 < (nodes.kind == "embedding").sum()
    assert {*drawn.edges.source, *drawn.edges.target} <= set(drawn.nodes.node)
    assert f"embed at {why.tokens.to_frame().nlargest(1, 'effect').position.item()}" in set(drawn.nodes.node)

    why.save(tmp_path / "why")
    loaded = Explanation.load(tmp_path / "why").graph
    assert (loaded.finding, loaded.files) == (why.graph.finding, why.graph.files)
    pd.testing.assert_frame_equal(loaded.edges, why.graph.edges)
    pd.testing.assert_frame_equal(loaded.views[0].nodes, drawn.nodes)
    assert (tmp_path / "why" / "graph.json").read_bytes() == loaded.files["graph.json"]


def test_random_neurons_are_active_ones_outside_the_graph_at_the_same_places():
    site = Site("neurons", 0)
    activations = torch.zeros(3, 100)
    activations[1] = -torch.arange(100.0)
    activations[2, :3] = 1
    supporting = [Neuron(site, 99, 1), Neuron(site, 98, 1), Neuron(site, 0, 2), Neuron(site, 1, 2)]
    generator = np.random.default_rng(0)
    draws = [
        _random_like(supporting, [*supporting, Neuron(site, 97, 1)], {site: activations}, generator) for _ in range(40)
    ]
    assert all([neuron.position for neuron in set(draw)].count(1) == 2 for draw in draws)
    drawn = {(neuron.position, neuron.index) for draw in draws for neuron in draw}
    assert drawn == {(1, index) for index in range(87, 97)} | {(2, 2)}
    assert activations[1, 99] == -99


def test_a_model_that_has_no_graph_says_why():
    with pytest.raises(InputError, match="needs the engine"):
        graph_of(wired(), WIRED_EXAMPLE, "hooks")
    with pytest.raises(InputError, match="no MLPs"):
        random_graph(d_mlp=0)
    with pytest.raises(InputError, match="no neuron that was measured changes the answer"):
        graph_of(wired(), Batch.from_tokens([[0, 1, 1, 2]], [5]))


def follows_neuronpedias_rules(saved, graph):
    """What its schema requires, and what its viewer assumes besides."""
    metadata = saved["metadata"]
    assert all(isinstance(metadata[name], str) for name in ("slug", "scan", "prompt"))
    assert re.fullmatch("[a-z0-9-]+", metadata["slug"])
    assert all(isinstance(token, str) for token in metadata["prompt_tokens"])
    assert isinstance(saved["qParams"], dict)
    types = {"node_id": str, "feature": int, "layer": str, "ctx_idx": int, "jsNodeId": str, "clerp": str}
    for node in saved["nodes"]:
        assert {name: type(node[name]) for name in types} == types
        assert node["feature_type"] in ("embedding", "cross layer transcoder", "logit")
        assert 0 <= node["ctx_idx"] < len(metadata["prompt_tokens"])
    nodes = {node["node_id"]: node for node in saved["nodes"]}
    assert len(nodes) == len({node["jsNodeId"] for node in saved["nodes"]}) == len(graph.nodes)
    assert [link["weight"] for link in saved["links"]] == graph.edges.weight.tolist()
    for link in saved["links"]:
        low, high = (int(nodes[link[end]]["layer"].replace("E", "-1")) for end in ("source", "target"))
        assert low < high
    (answer,) = [node for node in saved["nodes"] if node["feature_type"] == "logit"]
    probability = float(answer["clerp"].split("(p=")[1].split(")")[0])
    assert probability == pytest.approx(graph.removal.probability[0], abs=1e-3)


def test_it_saves_as_json_and_never_over_a_file_of_the_users(tmp_path):
    graph = graph_of(wired(), WIRED_EXAMPLE)
    saved = json.loads(graph.save(tmp_path / "graph.json").read_text())
    follows_neuronpedias_rules(saved, graph)
    assert [(link["source"], link["target"]) for link in saved["links"]] == [
        ("E_3_1", "0_2_1"),
        ("0_2_1", "1_4_3"),
        ("1_4_3", "3_5_3"),
    ]
    (tmp_path / "own.json").write_text("{}")
    with pytest.raises(InputError):
        graph.save(tmp_path / "own.json")
    assert (tmp_path / "own.json").read_text() == "{}"


@pytest.mark.slow
def test_it_is_the_same_on_cuda():
    model, example, expected = random_graph()
    with nullcontext() if torch.cuda.is_available() else pretend_gpu():
        found = graph_of(model.to("cuda"), example)
    for name, table in expected.tables.items():
        pd.testing.assert_frame_equal(found.tables[name], table, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_the_drawing_fits_and_shares_the_pages_selection(browser, tmp_path, width):
    *_, graph = random_graph(n_layers=4, d_mlp=30)
    drawing, *others = graph.views
    marked_up = replace(drawing, tokens=["<img src=x>", *drawing.tokens[1:]])
    path = Report("Why", replace(graph, views=[marked_up, *others])).save(tmp_path / "page.html")
    neurons = graph.nodes[graph.nodes.kind == "neuron"]
    assert len(neurons) == 50
    with browsing.opened(browser, path, viewport={"width": width, "height": 900}) as page:
        browsing.draw_all(page)
        figure = page.locator("figure.neuron-graph")
        assert figure.locator(".canvas").evaluate("(canvas) => canvas.scrollWidth <= canvas.clientWidth")
        assert "<img" in figure.locator(".x-labels").text_content()
        assert browsing.overprinted(page) == []
        centres = figure.locator("[data-name] circle").evaluate_all(
            "(all) => all.map((circle) => [circle.cx.baseVal.value, circle.cy.baseVal.value])"
        )
        assert len(centres) == 50 and torch.pdist(torch.tensor(centres).float()).min() >= 18

        first, second = neurons.drop_duplicates("component").iloc[:2].itertuples()
        figure.locator(f"[data-node='{first.node}'] rect").click()
        assert page.locator("#inspector").get_attribute("data-shown") == first.component
        assert f"{first.node} (" in figure.locator(".readout").text_content()
        page.locator("#inspector select").first.select_option(second.component)
        assert f"{second.node} (" in figure.locator(".readout").text_content()
        assert figure.locator(".edge.touched").count()
        page.keyboard.press("Escape")
        figure.locator("[data-node='answer']").press("Enter")
        assert "The answer's logit less the wrong answer's" in figure.locator(".readout").text_content()
        page.keyboard.press("Escape")
        assert not figure.locator(".edge.touched").count()
        browsing.click_through(page, actions=8)

import json
from dataclasses import replace

import command_lines
import numpy as np
import pandas as pd
import pytest
import torch
import wired
from hypothesis import given, settings
from hypothesis import strategies as st
from models import answer_length, configs, random_batch, random_model, random_state

from analyses.circuit import Circuit, check_circuit, find_circuit
from analyses.patch import patch
from interp import Batch, Config, InputError
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.edits.edit import BoundEdit
from interp.edits.operations import Resample
from interp.measure import edges as measure
from interp.measure.edges import EdgePatcher, estimate_edges
from interp.measure.metrics import LOGIT_DIFF
from interp.measure.sweep import sweep
from interp.models.describe import describe
from interp.models.graph import Graph
from interp.models.sites import parse
from interp.results import intervals
from interp.results.circuit import to_mask


def prepared(model, batch):
    return choose_backend(model, batch), Graph(describe(model)), batch


def test_gpt2_small_has_32491_edges():
    assert len(Graph(Config(50257, 1024, 768, 12, 12, 64, 3072))) == 32_491


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_edges_are_ranked_though_the_caller_has_turned_gradients_off(mode):
    model = wired.model()
    with mode():
        found = find_circuit(model, wired.pairs(40, 0))
        assert not torch.is_grad_enabled()
    pd.testing.assert_frame_equal(found.to_frame(), find_circuit(model, wired.pairs(40, 0)).to_frame())


@pytest.mark.parametrize("method", ["eap", "eap-ig", "mask"])
def test_exactly_the_planted_edges_are_found(method):
    found = find_circuit(wired.model(), wired.pairs(40, 0), validation=wired.pairs(40, 1), method=method, mask_steps=50)
    own = found.tables["edges"]
    assert own.stable.all() and own.needed.all() and own.removed.tolist() == pytest.approx([1, 1, 1], abs=1e-3)
    assert set(found.to_frame().query("chosen > 0").component) == wired.PLANTED
    assert (found.summary["edges_low"], found.summary["edges_high"]) == (3, 3)
    assert found.summary["kl_faithfulness"] == pytest.approx(1, abs=1e-3) and "Every edge is stable" in found.finding
    assert set(found.circuit.edges) == set(found.top(3)) == wired.PLANTED
    assert found.to_frame().effect[3:].abs().max() < 1e-4
    assert found.to_frame().measured[:3].tolist() == pytest.approx([1, 1, 1], abs=1e-3)
    assert found.tables["controls"].faithfulness.tolist() == pytest.approx([1, 0, 0], abs=1e-3)
    assert found.summary["accuracy"] == 1
    assert set(found.tables["nodes"].component[:3]) == {"embed", "L0H1", "L1H2"}


@settings(max_examples=25)
@given(configs(), st.integers(0, 99), st.sampled_from([1, 3]))
def test_cut_edges_equal_edits_through_hooks(config, seed, answer):
    """All edges are the clean run, none the corrupt one, and all of one sender's are a patch of that sender."""
    model = build(config, random_state(config, seed))
    executor, graph, batch = prepared(model, random_batch(config, seed=seed, answer=answer_length(config, answer)))
    senders = [index for index, name in enumerate(graph.senders) if not name.endswith("embed")][::2]
    masks = [graph.full, graph.full & False, *(graph.full & (torch.arange(len(graph.senders)) != s) for s in senders)]
    edits = [[BoundEdit(parse(graph.senders[sender], config), Resample(batch.corrupted()))] for sender in senders]
    plain = sweep(choose_backend(model, batch, "hooks"), batch, edits, [LOGIT_DIFF], corrupt=batch.corrupted())
    found = EdgePatcher(executor, graph, batch, [LOGIT_DIFF]).measure(masks, "")[0]
    torch.testing.assert_close(found, torch.cat([plain.clean, plain.corrupt, plain.edited[0]]), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def split():
    """A model with TransformerLens's hooks on each reader's input, and on each head's output."""
    model = random_model(n_layers=3).requires_grad_(False)
    for flag in ("split_qkv_input", "attn_result", "hook_mlp_in"):
        getattr(model, f"set_use_{flag}")(True)
    return model


def hook_of(name):
    """A sender's or a reader's hook, and its place on the head axis."""
    if name in ("embed", "logits"):
        return {"embed": "hook_embed", "logits": "blocks.2.hook_resid_post"}[name], ...
    (part,) = parse(name, Config(1, 1, 1, 3, 2, 1, 1))
    hook = {"z": "attn.hook_result", "mlp_out": "hook_mlp_out"}.get(part.site.kind, f"hook_{part.site.kind}_input")
    return f"blocks.{part.site.layer}.{hook}", ... if part.head is None else (slice(None), slice(None), part.head)


def with_edges(model, batch, graph, scale, along=1.0):
    """The clean run, but each edge carries `scale` of its change from the corrupt run. One hook an edge."""
    corrupt, now = model.run_with_cache(batch.corrupt)[1], {}
    hooks = [("hook_embed", lambda x, hook: torch.lerp(corrupt["hook_embed"], x, along))]
    hooks += [(name, lambda x, hook: now.update({hook.name: x})) for name in {hook_of(s)[0] for s in graph.senders}]
    for (reader, sender), share in zip(graph.edges.tolist(), scale, strict=True):
        (read, at), (sent, head) = hook_of(graph.readers[reader]), hook_of(graph.senders[sender])

        def carry(x, hook, at=at, sent=sent, head=head, share=share):
            x = x.clone()
            x[at] += (share - 1) * (now[sent] - corrupt[sent])[head]
            return x

        hooks.append((read.replace("mlp_out", "mlp_in"), carry))
    logits = model.run_with_hooks(batch.prompts, fwd_hooks=hooks)[:, -1]
    return (logits.gather(1, batch.answers) - logits.gather(1, batch.wrong))[:, 0]


@pytest.mark.parametrize("density", [0.3, 0.6, 0.97])
def test_any_circuit_equals_transformer_lenss_input_hooks(split, density):
    executor, graph, batch = prepared(split, random_batch(describe(split), ragged=False))
    kept = torch.rand(len(graph), generator=torch.Generator().manual_seed(1)) < density
    # Sets that begin alike share their first stages, whatever order they are given in.
    sets = [kept ^ (torch.arange(len(graph)) == flipped) for flipped in (-1, 3, len(graph) - 2, 40, 70, -1)]
    patcher, expected = (
        EdgePatcher(executor, graph, batch, [LOGIT_DIFF]),
        [with_edges(split, batch, graph, each.float()) for each in sets],
    )
    for _ in range(2):  # the second call finds the corrupt run kept
        found = patcher.measure([graph.mask(each.nonzero()[:, 0]) for each in sets], "")[0]
        torch.testing.assert_close(found.float(), torch.stack(expected), atol=1e-5, rtol=0)


def test_eap_is_the_derivative_of_the_metric_in_each_edges_strength(split, monkeypatch):
    executor, graph, batch = prepared(split, random_batch(describe(split), ragged=False))
    scale = torch.ones(len(graph), requires_grad=True)
    with_edges(split, batch, graph, scale).sum().backward()
    for floats in (measure.CHUNK_FLOATS, 1):
        monkeypatch.setattr(measure, "CHUNK_FLOATS", floats)
        found = estimate_edges(executor, graph, batch, LOGIT_DIFF, [1.0]).edges[0]
        torch.testing.assert_close(found.float(), scale.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "fields", [{}, {"architecture": "encoder-decoder"}, {"architecture": "encoder-decoder", "summary": True}]
)
def test_integrated_gradients_out_of_the_embedding_add_up_to_the_gap(fields):
    model = random_model(act_fn="gelu", n_heads=4, n_key_value_heads=2, **fields)
    executor, graph, batch = prepared(model, random_batch(describe(model), answer=2))
    found = estimate_edges(executor, graph, batch, LOGIT_DIFF, (np.arange(16) + 0.5) / 16)
    assert found.senders[0, 0].item() == pytest.approx((found.clean - found.corrupt).sum().item(), rel=0.02)


def test_an_interval_from_running_sums_is_that_of_the_values():
    rng = np.random.default_rng(0)
    gaps = rng.normal(3, 1, 300)
    x = (0.4 * gaps + rng.normal(0, 0.3, 300))[None]
    sums = np.stack([x.sum(1), (x * x).sum(1), x @ gaps])
    expected = np.ravel(intervals.Means.of_ratios([(x, gaps)]).bounds())
    assert np.ravel(intervals.Means.of_sums(sums, gaps).bounds()) == pytest.approx(expected, abs=1e-3)


def test_an_exact_edge_into_the_logits_is_a_path_patch_where_no_mlp_follows():
    model = random_model(d_mlp=0)
    batch = random_batch(describe(model), rows=12)
    other = Batch.from_tokens([[5, 6, 7], [7, 8, 9]], [1, 2], wrong=[3, 4], corrupt=[[5, 6, 8], [7, 8, 3]])
    exact = find_circuit(model, batch, validation=other, exact=99).to_frame().set_index("component").measured
    assert exact["L0H1->logits"] == pytest.approx(patch(model, batch, to="logits", direction="noise")["L0H1"], abs=1e-4)


def test_a_hypothesis_is_heads_or_edges():
    model, data = wired.model(), wired.pairs(20, 0)
    assert check_circuit(model, data, "L0H1, l1h2")["circuit"] == pytest.approx(1, abs=1e-3)
    assert check_circuit(model, data, ["embed -> L0H1", "L0H1→L1H2", "L1H2->logits"]).summary["edges"] == 7
    assert check_circuit(model, data, "L0H0,L1H2")["circuit"] == pytest.approx(0, abs=1e-3)
    assert check_circuit(model, data, []).to_frame().effect.tolist() == pytest.approx([0, 0, 1], abs=1e-4)
    for names, message in [("L1H2->L0H1.q", "no edge"), ("L5H0", "no head or MLP 'L5H0'"), ([9.6], "list of names")]:
        with pytest.raises(InputError, match=message):
            check_circuit(model, data, names)
    with pytest.raises(InputError, match="needs corrupt prompts"):
        find_circuit(model, replace(data, corrupt=None))


def test_named_heads_keep_all_mlps_unless_some_are_named():
    graph = Graph(describe(random_model()))

    def senders(names):
        return {graph.senders[index] for index in to_mask(Circuit(names), graph).any(0).nonzero()[:, 0]}

    assert senders("L0H1") == {"embed", "L0H1", "L0.mlp", "L1.mlp"}
    assert senders("L0H1,L1.mlp") == {"embed", "L0H1", "L1.mlp"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('["L0H1", "embed->logits"]', None),
        ('\ufeff{"Heads": ["L0H1"], "edges": ["embed -> logits"]}', None),
        ('{"format": 1, "nodes": ["L0H1"], "edges": ["embed->logits"]}', None),
        ('{"format": 2}', "format 2"),
        ('{"head": []}', "unknown key 'head'"),
        ('{"heads": "L0H1"}', "must be a list"),
        ("[L0H1]", "is not a circuit"),
    ],
)
def test_a_circuit_file(text, expected, tmp_path):
    (tmp_path / "own.json").write_text(text, encoding="utf-8")
    if expected:
        with pytest.raises(InputError, match=expected):
            Circuit.load(tmp_path / "own.json")
    else:
        Circuit.load(tmp_path / "own.json").save(tmp_path / "again.json")
        assert Circuit.load(tmp_path / "again.json") == Circuit(["L0H1", "embed->logits"])


def test_the_command_saves_a_circuit_that_tests_as_reported(family, tmp_path):
    made, first, second = family("llama"), tmp_path / "first", tmp_path / "second"
    shared = [str(made.folder), "--data", "ioi", "--examples", "16"]
    assert command_lines.command("circuit")([*shared, "--exact", "3", "--out", str(first)]) == 0
    summary, curve = json.loads((first / "summary.json").read_text()), pd.read_csv(first / "faithfulness.csv")
    fractions = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100
    own = curve[curve.kind == "circuit"].set_index("top_edges").faithfulness
    misses = (1 - own[(fractions * summary["graph_edges"]).astype(int)]).abs()
    assert summary["cmd"] == pytest.approx(np.trapezoid(misses, fractions))
    assert own[summary["top_edges"]] == pytest.approx(summary["faithfulness"], abs=1e-4)
    tried = pd.read_csv(first / "search.csv").set_index("top_edges").faithfulness
    assert tried[summary["top_edges"] - 1] < 0.9 <= tried[summary["top_edges"]]
    assert not pd.read_csv(first / "scores.csv").exact.any() and not pd.read_csv(first / "nodes.csv").exact.any()
    assert (summary["examples"], summary["validation_examples"]) == (8, 8)
    assert command_lines.command("circuit")([*shared, "--test", str(first / "circuit.json"), "--out", str(second)]) == 0
    assert json.loads((second / "summary.json").read_text())["edges"] == summary["edges"]


def test_shares_of_edges_and_their_gradient_equal_transformer_lenss_input_hooks(split):
    executor, graph, batch = prepared(split, random_batch(describe(split), ragged=False))
    shares = torch.rand(len(graph), generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = with_edges(split, batch, graph, shares)
    reader, run = measure.edge_run(executor, graph, batch, torch.arange(len(batch)), [LOGIT_DIFF])
    logits = run.weighted_logits(torch.zeros(graph.full.shape).masked_scatter(graph.full, shares))
    found = reader.scores(logits, logits)[0].float()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(values.sum(), shares)[0] for values in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_each_edges_removal_is_the_circuit_checked_without_it():
    model = random_model()
    data, validation = (random_batch(describe(model), rows=12, seed=seed, ragged=False) for seed in (0, 1))
    found = find_circuit(model, data, validation=validation, faithfulness=0.5, exact=1)
    assert len(found.circuit) == found.summary["edges"] == len(found.tables["edges"]) > 1
    for edge in found.tables["edges"].head(2).itertuples():
        without = check_circuit(model, data, found.circuit - Circuit(edge.component), metric="kl")["circuit"]
        assert edge.removed_kl == pytest.approx(found.summary["kl_faithfulness"] - without, abs=1e-4)
        without = check_circuit(model, data, found.circuit - Circuit(edge.component))["circuit"]
        assert edge.removed == pytest.approx(found.summary["faithfulness"] - without, abs=1e-4)

"""Gemma 4 with all that sets it apart: wider global heads, shared keys, per-layer embeddings and a scaled stream."""

from functools import cache
from statistics import fmean

import pytest
import torch
import zoo
from zoo_table import CLEAN, CORRUPT, GEMMA_4

import headwise as hw
from interp.backends.choice import choose_backend
from interp.backends.engine.edge_routes import Routes
from interp.measure.edges import edge_run
from interp.measure.metrics import KL
from interp.models.describe import describe
from interp.models.graph import Graph

pytestmark = pytest.mark.lens

RIGHT = [[7], [16], [23], [38]]
PAIRS = hw.Batch.from_tokens(CLEAN, RIGHT, corrupt=CORRUPT)
DEEP = GEMMA_4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 16,
}
VARIANTS = {
    "shared": DEEP | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "use_double_wide_mlp": True},
    "experts": DEEP | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
}
EVERY = pytest.mark.parametrize("name", ["shared", pytest.param("experts", marks=pytest.mark.slow)])


@cache
def built(name):
    model = zoo.original(zoo.config("gemma4", **zoo.gemma_4(**VARIANTS[name])))
    reference = zoo.Reference(model)
    for block, scale in zip(reference.blocks, [0.3, 1.4, 0.6, 0.1], strict=True):
        block.layer_scalar.fill_(scale)
    return model, reference


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def kept_by(model, reference, circuit):
    clean, corrupt = (fmean(map(reference.logprob, side, RIGHT)) for side in (CLEAN, CORRUPT))
    return corrupt + hw.check_circuit(model, PAIRS, circuit, metric="logprob")["circuit"] * (clean - corrupt)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@EVERY
def test_each_kind_of_component_is_patched_as_by_a_hook(name, executor):
    model, reference = built(name)
    local, wide, _, last = reference.blocks
    head_1 = (1, slice(None))
    places = {
        "L0H1.k": (local.self_attn.k_norm, head_1),
        "L0H1.v": (local.self_attn.v_norm, head_1),
        "L1H1.q": (wide.self_attn.q_norm, head_1),
        "L1H0.k": (wide.self_attn.k_norm, (0, slice(None))),
        "L1H0.v": (wide.self_attn.v_norm, (0, slice(None))),
        "L1H1": (wide.self_attn.o_proj, (slice(16, 32),)),
        "L2N20": (reference.mlp(2), (20,)),
        "L2.resid_pre": (reference.blocks[2], (slice(None),)),
        "L3H1.q": (last.self_attn.q_norm, head_1),
        "L3H1": (last.self_attn.o_proj, (slice(16, 32),)),
        "L3.mlp": (last.post_feedforward_layernorm, (slice(None),)),
    }
    if name == "shared":
        places["L1.ple"] = (wide.post_per_layer_input_norm, (slice(None),))
    scores = hw.patch(model, PAIRS, components=list(places), metric="logprob", executor=executor)
    patched = scores.to_frame().set_index("component").patched
    for part, (module, features) in places.items():
        expected = []
        for clean, corrupt, answer in zip(CLEAN, CORRUPT, RIGHT, strict=True):
            source = reference.read(clean, module)

            def edit(x, source=source, features=features):
                x = x.clone()
                x[(..., *features)] = source[(..., *features)]
                return x

            expected.append(reference.logprob(corrupt, answer, inputs=[(module, edit)]))
        assert patched[part] == close(fmean(expected)), part


def test_a_layer_that_shares_keys_says_whose_they_are():
    with pytest.raises(hw.InputError, match="shares the keys and values of layer 1"):
        hw.patch(built("shared")[0], PAIRS, components="L3H0.k", metric="logprob")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"to": "L3H1.q"}, {"to": "L1H0.k"}, {"site": "resid_mid", "by_position": True}])
def test_the_backends_agree_on_paths_and_positions(options):
    model, _ = built("shared")
    engine, hooks = (hw.patch(model, PAIRS, metric="logprob", executor=name, **options) for name in ("engine", "hooks"))
    # In the metric's own units: an effect is a share of a small gap, which magnifies rounding.
    assert list(engine.to_frame().patched) == close(list(hooks.to_frame().patched))


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["last", -8, None])
def test_the_backends_agree_after_a_long_common_opening(positions):
    model = zoo.original(zoo.config("gemma4", **zoo.gemma_4(**VARIANTS["shared"], max_position_embeddings=99)))
    opening = [3 + number * 7 % 30 for number in range(60)]
    data = hw.Batch.from_tokens([opening + row for row in CLEAN], RIGHT)
    options = {"components": "all", "method": "zero", "positions": positions}
    engine, hooks = (hw.ablate(model, data, executor=name, **options) for name in ("engine", "hooks"))
    assert list(engine.effects.mean) == close(list(hooks.effects.mean))


@EVERY
def test_attribution_allows_for_the_scales_of_later_layers(name):
    model, reference = built(name)
    scores = hw.attribute(model, hw.Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4), total=False)
    direct = [reference.direct_logits(row, reference.heads(1), slice(16, 32)) for row in CLEAN]
    assert scores["L1H1"] == close(1.4 * 0.6 * 0.1 * fmean(float(row[7] - row[9]) for row in direct))
    whole = map(reference.uncapped_logits, CLEAN)
    assert scores.to_frame().effect.sum() == close(fmean(float(row[7] - row[9]) for row in whole))


@EVERY
def test_a_circuit_without_a_node_is_that_node_patched(name):
    model, reference = built(name)
    edges = Graph(describe(model)).names
    for node in ["L1H1", "L2H0", "L2.mlp", *(["L1.ple"] if name == "shared" else [])]:
        patched = hw.patch(model, PAIRS, components=node, direction="noise", metric="logprob", executor="hooks")
        others = [edge for edge in edges if not edge.startswith(f"{node}->")]
        assert kept_by(model, reference, others) == close(patched.to_frame().patched.item()), node


def test_masks_of_0_and_1_are_that_circuit():
    model, _ = built("shared")
    graph = Graph(describe(model))
    _, run = edge_run(choose_backend(model, PAIRS), graph, PAIRS, torch.arange(len(PAIRS)), [KL])
    mask = graph.full & (torch.rand(graph.full.shape, generator=torch.Generator().manual_seed(0)) < 0.7)
    expected = run.logits(*run.hidden([Routes(graph, mask)]))
    torch.testing.assert_close(run.weighted_logits(mask.float()), expected, atol=1e-4, rtol=1e-4)


def test_a_circuit_can_reach_a_head_through_the_keys_that_it_shares():
    """Only the values of layer 0 are clean, and only L2H0, which reads them, reaches the logits."""
    model, reference = built("shared")
    values = reference.blocks[0].self_attn.v_norm
    expected = []
    for clean, corrupt, answer in zip(CLEAN, CORRUPT, RIGHT, strict=True):
        source = reference.read(clean, values)
        seen = []
        held = reference.read(corrupt, reference.heads(0))
        edits = [(values, lambda _, x=source: x), (reference.heads(0), lambda _, z=held: z)]
        reference.run(corrupt, [*edits, (reference.heads(2), lambda z, seen=seen: seen.append(z) or z)])
        z = reference.read(corrupt, reference.heads(2))
        mixed = torch.cat([seen[0][..., :8], z[..., 8:]], -1)
        block = reference.blocks[2]
        with torch.no_grad():
            after, before = (block.post_attention_layernorm(reference.heads(2)(each)) for each in (mixed, z))
        arrival = (reference.final_norm, lambda x, change=0.6 * 0.1 * (after - before): x + change)
        expected.append(reference.logprob(corrupt, answer, inputs=[arrival]))
    assert fmean(expected) != close(fmean(map(reference.logprob, CORRUPT, RIGHT)))
    assert kept_by(model, reference, ["embed->L0H0.v", "L2H0->logits"]) == close(fmean(expected))


@EVERY
def test_generation_gives_the_models_own_tokens(name):
    model, _ = built(name)
    texts = hw.generate(model, PAIRS, max_tokens=8, executor="engine")
    for prompt, text in zip(CLEAN, texts, strict=True):
        written = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
        assert text == " ".join(str(token) for token in written.tolist() if token != 1)


@pytest.mark.slow
@EVERY
def test_a_prompts_graph_adds_up(name):
    why = hw.explain(built(name)[0], PAIRS[1])
    assert not why.warnings
    nodes = why.graph.nodes.dropna(subset="input").set_index("node")
    incoming = why.graph.edges.groupby("target").weight.sum().reindex(nodes.index, fill_value=0)
    assert list(incoming + nodes.bias + nodes.left_out) == close(list(nodes.input))

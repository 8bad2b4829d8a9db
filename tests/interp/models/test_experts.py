"""Experts and routers as components, against plain torch hooks on Hugging Face's model."""

import os
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import zoo
from plain_experts import PlainExperts
from zoo_table import CLEAN, CORRUPT, GEMMA_4, TABLE

import headwise as hw

pytestmark = pytest.mark.lens

RIGHT = [[7], [16], [23], [38]]
PAIRS = hw.Batch.from_tokens(CLEAN, RIGHT, corrupt=CORRUPT)
BESIDE_DENSE = GEMMA_4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
MODELS = {name: TABLE[name][:2] for name in ("qwen3-moe", "gpt-oss", "mixtral", "olmoe")}
MODELS["gemma4"] = ("gemma4", zoo.gemma_4(**BESIDE_DENSE))
EVERY = pytest.mark.parametrize(
    "name", [name if name == "gpt-oss" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
BOTH = pytest.mark.parametrize("executor", ["engine", "hooks"])


@cache
def built(name):
    model_type, switches = MODELS[name]
    model = zoo.original(zoo.config(model_type, **switches))
    return model, PlainExperts(model)


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def drops(plain, *edits):
    return [plain.logprob(*row) - plain.logprob(*row, *edits) for row in zip(CLEAN, RIGHT, strict=True)]


def values(scores, name):
    return scores.effects.values[list(scores.effects.rows.component).index(name)].tolist()


@BOTH
@EVERY
def test_each_expert_is_ablated_as_by_a_hook(name, executor):
    model, plain = built(name)
    scores = hw.ablate(model, PAIRS, components="experts", method="zero", metric="logprob", executor=executor)
    assert len(scores.to_frame()) == 8
    for layer, expert in [(0, 0), (0, 3), (1, 1), (1, 2)]:
        assert values(scores, f"L{layer}E{expert}") == close(drops(plain, plain.without(layer, expert)))
    assert abs(scores.effects.values).max() > 0.01


@BOTH
@EVERY
def test_an_expert_and_a_router_are_patched_as_by_hooks(name, executor):
    model, plain = built(name)
    names = "L0E1,L1E2,L0.router,L1.router"
    scores = hw.patch(model, PAIRS, components=names, metric="logprob", executor=executor)
    patched = scores.to_frame().set_index("component").patched
    for layer, expert in [(0, 1), (1, 2)]:
        by_expert, by_router = [], []
        for clean, corrupt, answer in zip(CLEAN, CORRUPT, RIGHT, strict=True):
            given = plain.arguments(clean, layer)
            written = plain.writing(layer, expert, plain.output(layer, expert, *given))
            by_expert.append(plain.logprob(corrupt, answer, written))
            by_router.append(plain.logprob(corrupt, answer, plain.routed(layer, *given[1:])))
        assert patched[f"L{layer}E{expert}"] == close(sum(by_expert) / 4)
        assert patched[f"L{layer}.router"] == close(sum(by_router) / 4)


@BOTH
@EVERY
def test_tokens_are_routed_afresh_after_an_earlier_edit(name, executor):
    model, plain = built(name)
    earlier = [plain.without(0, 0), plain.without(0, 1)]
    before, after = (plain.arguments(CLEAN[2], 1, *edits)[1].sort().values for edits in ([], earlier))
    assert not torch.equal(before, after)

    first = hw.Edit("L0E0,L0E1", hw.Zero())
    trials = {f"expert {number}": [first, hw.Edit(f"L1E{number}", hw.Zero())] for number in range(4)}
    trials["router"] = [first, hw.Edit("L1.router", hw.Resample(PAIRS))]
    scores = hw.measure(model, PAIRS, trials, metric="logprob", executor=executor)
    for number in range(4):
        assert values(scores, f"expert {number}") == close(drops(plain, *earlier, plain.without(1, number)))
    held = [
        plain.logprob(*row) - plain.logprob(*row, *earlier, plain.routed(1, *plain.arguments(row[0], 1)[1:]))
        for row in zip(CLEAN, RIGHT, strict=True)
    ]
    assert values(scores, "router") == close(held)


@BOTH
@EVERY
def test_a_router_can_send_tokens_to_more_experts_or_to_none(name, executor):
    model, plain = built(name)
    weights = torch.tensor([0.1, 0.2, 0.3, 0.4])
    trials = {"all": hw.Edit("L0.router", hw.Set(weights)), "none": hw.Edit("L0.router", hw.Zero())}
    scores = hw.measure(model, PAIRS, trials, metric="logprob", executor=executor)
    expected = []
    for prompt, answer in zip(CLEAN, RIGHT, strict=True):
        everywhere = plain.routed(0, torch.arange(4).repeat(len(prompt), 1), weights.repeat(len(prompt), 1))
        expected.append(plain.logprob(prompt, answer) - plain.logprob(prompt, answer, everywhere))
    assert values(scores, "all") == close(expected)
    assert values(scores, "none") == close(drops(plain, *(plain.without(0, number) for number in range(4))))


@BOTH
def test_the_mean_of_an_expert_counts_the_tokens_that_it_is_not_sent(executor):
    model, plain = built("gpt-oss")
    outputs = torch.stack([plain.output(1, 2, *plain.arguments(row, 1))[-1] for row in CLEAN]).detach()
    assert 0 < outputs.any(1).sum() < len(CLEAN)
    scores = hw.ablate(model, PAIRS, components="L1E2", positions="last", metric="logprob", executor=executor)
    assert values(scores, "L1E2") == close(drops(plain, plain.writing(1, 2, outputs.mean(0))))


@BOTH
def test_activations_give_the_weights_and_the_outputs(executor):
    model, plain = built("gpt-oss")
    found = hw.activations(model, PAIRS[2], "L1.router,L1E2,L1.experts,L1.mlp", executor=executor)
    _, chosen, weights = plain.arguments(CLEAN[2], 1)
    torch.testing.assert_close(found["L1.router"][0], torch.zeros(12, 4).scatter(1, chosen, weights))
    torch.testing.assert_close(found["L1.experts"][:, :, 2], found["L1E2"])
    torch.testing.assert_close(found["L1.experts"].sum(2), found["L1.mlp"])


@EVERY
def test_generation_is_edited_as_the_users_own_model_is(name):
    model, plain = built(name)
    prompt = torch.tensor([CLEAN[1]])
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with plain.without(0, 1)():
        expected = model.generate(prompt, **options)
    with hw.edited(model, hw.Edit("L0E1", hw.Zero())):
        found = model.generate(prompt, **options)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    written = " ".join(str(token) for token in expected.sequences[0, len(CLEAN[1]) :].tolist() if token != 1)
    (text, *_) = hw.generate(model, PAIRS[1:], edits=hw.Edit("L0E1", hw.Zero()), max_tokens=6, executor="engine")
    assert text == written


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"site": "expert", "by_position": True},
        {"site": "expert", "screen": 3},
        {"site": "router", "screen": 1},
        {"site": "expert", "to": "logits"},
        {"components": "L0E1,L0.router", "to": "L1H1.v"},
    ],
)
def test_the_backends_agree_on_other_ways_to_patch(options):
    model, _ = built("qwen3-moe")
    engine, hooks = (hw.patch(model, PAIRS, metric="logprob", executor=name, **options) for name in ("engine", "hooks"))
    exact = engine.effects.measured & hooks.effects.measured
    assert exact.any()
    assert list(engine.effects.mean[exact]) == close(list(hooks.effects.mean[exact]))


def test_a_knockout_leaves_a_sink_its_share():
    model, plain = built("gpt-oss")

    def masked(_, arguments, keywords):
        mask = keywords["attention_mask"].clone()
        mask[..., -1, 1] = -torch.inf
        return arguments, keywords | {"attention_mask": mask}

    cut = hw.Edit("L1.pattern", hw.Knockout([1]), positions="last")
    attention = model.model.layers[1].self_attn
    expected = drops(plain, lambda: attention.register_forward_pre_hook(masked, with_kwargs=True))
    assert values(hw.measure(model, PAIRS, {"cut": cut}, metric="logprob"), "cut") == close(expected)


def test_experts_are_drawn_by_layer_and_number():
    scores = hw.ablate(built("gpt-oss")[0], PAIRS, components="experts", method="zero", metric="logprob")
    drawn = scores.views[0]
    assert (drawn.x_title, drawn.names[1][3]) == ("expert", "L1E3")
    assert drawn.values[1, 3] == pytest.approx(scores["L1E3"])


@pytest.mark.parametrize(
    ("model_type", "names", "message"),
    [
        ("mixtral", "L0E8", "L0E0 to L1E7"),
        ("llama", "L0E0", "no mixture of experts"),
        ("llama", "experts", "no mixture of experts"),
        ("llama", "L1.router", "no mixture of experts"),
    ],
)
def test_a_missing_expert_is_refused(model_type, names, message):
    with pytest.raises(hw.InputError, match=message):
        hw.ablate(zoo.original(zoo.config(model_type)), PAIRS, components=names)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@EVERY
def test_a_checkpoint_loads_whole_and_is_not_left_mapped_beside_its_experts(name, tmp_path):
    model, _ = built(name)
    model.save_pretrained(tmp_path)
    environment = dict(os.environ)
    loaded = hw.load_pretrained(tmp_path)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert os.environ == environment
    found, expected = (hw.ablate(each, PAIRS, components="L0E1", method="zero")["L0E1"] for each in (loaded, model))
    assert found == close(expected)

"""`edited` on the user's own Hugging Face model edits that very model, as plain torch hooks would."""

import copy
import warnings

import families
import pandas as pd
import pytest
import torch
import transformers
import zoo
from own_models import PAIRS, TOKENS, original
from zoo_table import TABLE

import headwise as hw
from interp.models.adapters import taps
from interp.models.describe import describe
from interp.models.hooks import HOOKS
from interp.models.lens import major_version
from interp.models.opening import open_model
from interp.models.sites import Component, sites

pytestmark = pytest.mark.lens

KEPT = torch.arange(zoo.WIDTH) // 8 != 1
NO_HEAD = hw.Edit("L0H1", hw.Zero())
GREEDY = {"max_new_tokens": 4, "do_sample": False}
QUICK = ["gpt2", "neox-parallel", "olmo2", "opt", "granite-scaled-stream"]
MORE = {"gpt-oss": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2})}
# What analyses refuse to edit, under one version of TransformerLens or both.
REFUSED = {
    "neurons": ("mixtral", "olmoe", "gpt-oss", "opt", "opt-350m", "falcon"),
    "pattern": ("gpt-neo", "gptj", "opt", "opt-350m", "falcon", "gemma4"),
}


def without_head(model):
    return zoo.Reference(model).heads(0).register_forward_pre_hook(lambda _, x: x[0] * KEPT)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def edits_of_every_kind(model, left_out=()):
    """One for each kind of site and stack, which no mix-up of heads, features or positions would survive."""
    config = describe(model)

    def ramp(x):
        return x * torch.linspace(-1, 2, x.shape[-1])

    for kind in HOOKS.keys() - set(left_out):
        for site in sites(config, kind):
            if site.layer == 0:
                head = (0 if kind in "kv" and config.kv_heads == 1 else 1) if kind in (*"qkvz", "pattern") else None
                yield hw.Edit(str(Component(site, head)), hw.Scale(0.3) if kind == "pattern" else ramp, [1, -1])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in (*TABLE, *MORE)]
)
@torch.no_grad()
def test_every_site_is_the_one_that_analyses_edit(name):
    model_type, switches, *_ = (TABLE | MORE)[name]
    own = zoo.original(zoo.config(model_type, **switches))
    twin, plain = open_model(own).module, own(TOKENS).logits
    edits = list(edits_of_every_kind(own, [kind for kind, names in REFUSED.items() if name in names]))
    with hw.edited(twin, edits):
        expected = twin(TOKENS)
    with hw.edited(own, edits):
        close(own(TOKENS).logits, expected)
        cached = own.generate(TOKENS[:, :3], **GREEDY)
        assert torch.equal(cached, own.generate(TOKENS[:, :3], use_cache=False, **GREEDY))
    assert (expected - plain).abs().max() > 0.01
    assert torch.equal(own(TOKENS).logits, plain)


@pytest.mark.parametrize("family", ["t5", "t5-gated", "bert"])
@torch.no_grad()
def test_encoders_too(family):
    own = families.original(family, zoo.VOCABULARY)
    twin, output = open_model(own).module, TOKENS[:, :3]
    ignores_patterns = family == "bert" or major_version() > 3
    edits = list(edits_of_every_kind(own, ["pattern"] if ignores_patterns else []))
    named = {} if family == "bert" else {"decoder_input_ids": output}
    with hw.edited(twin, edits):
        expected = twin(TOKENS, **named) if hasattr(twin, "original_model") else twin(TOKENS, output)
    with hw.edited(own, edits):
        close(own(TOKENS, **named).logits, expected)
    assert (expected - own(TOKENS, **named).logits).abs().max() > 0.01


@torch.no_grad()
def test_an_encoder_decoder_generates_from_padded_sources():
    own = families.original("t5", zoo.VOCABULARY)
    tokens = torch.tensor([[5, 6, 7, 8], [9, 4, 2, 2]])
    mask, scores = tokens != 2, {"output_logits": True, "return_dict_in_generate": True}
    factor = torch.tensor([[1, 1, 1, -1], [1, -1, 1, 1]])[:, :, None]
    with own.encoder.block[0].register_forward_pre_hook(lambda _, x: (x[0] * factor, *x[1:])):
        expected = own.generate(tokens, attention_mask=mask, **scores, **GREEDY).logits
    with hw.edited(own, hw.Edit("enc.L0.resid_pre", hw.Scale(-1), "last")):
        close(own.generate(tokens, attention_mask=mask, **scores, **GREEDY).logits, expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}])
@torch.no_grad()
def test_last_is_the_prompts_last_token_in_left_padded_generation(options):
    own, tokens = original("qwen3"), torch.tensor([[5, 6, 7, 8], [2, 2, 9, 4]])
    options = options | GREEDY | {"attention_mask": (tokens != 2).long(), "output_logits": True}

    def flip(_, arguments):
        stream = arguments[0].clone()
        if stream.shape[1] >= 4:
            stream[:, 3] *= -1
            stream[: len(stream) // 2, 0] *= -1
            stream[len(stream) // 2 :, 2] *= -1
        return stream

    with own.model.layers[1].register_forward_pre_hook(flip):
        expected = own.generate(tokens, return_dict_in_generate=True, **options).logits
    with hw.edited(own, hw.Edit("L1.resid_pre", hw.Scale(-1), [0, "last"])):
        close(own.generate(tokens, return_dict_in_generate=True, **options).logits, expected)


class Recorder:
    def __init__(self):
        self.seen = []

    def record(self, module, _, output):
        self.seen.append((module, output if isinstance(output, torch.Tensor) else output[0]))


@pytest.mark.parametrize("path", ["transformer.h.1", "transformer.h.1.attn", "transformer.h.1.attn.c_attn"])
@torch.no_grad()
def test_the_users_hooks_act_as_they_would_outside(path):
    own = original("gpt2")
    module = own.get_submodule(path)

    def recorded(context):
        before, inside = Recorder(), Recorder()
        handle = module.register_forward_hook(before.record)
        with context():
            own(TOKENS)
            handle.remove()
            handle = module.register_forward_hook(inside.record)
            own(TOKENS[:, :3])
        handle.remove()
        assert [len(before.seen), len(inside.seen)] == [1, 1] and before.seen[0][0] is module
        return before.seen[0][1], inside.seen[0][1]

    close(recorded(lambda: hw.edited(own, NO_HEAD)), recorded(lambda: without_head(own)))


@torch.no_grad()
def test_a_hook_that_changes_attention_is_kept_in_edited_and_named_in_an_analysis():
    own = original("qwen3")
    own.model.layers[1].self_attn.register_forward_hook(lambda _, x, y: (y[0] * 1.0001, *y[1:]))
    with without_head(own):
        expected = own(TOKENS).logits
    with hw.edited(own, NO_HEAD):
        assert torch.equal(own(TOKENS).logits, expected)
    with pytest.raises(hw.InputError, match=r"model\.layers\.1\.self_attn, so an analysis would leave out your hook"):
        hw.ablate(own, PAIRS)


def test_an_analysis_calls_the_users_own_bound_method():
    own, recorder = original("qwen3"), Recorder()
    own.model.layers[0].mlp.register_forward_hook(recorder.record)
    hw.activations(own, PAIRS[:1], "L0.mlp", executor="hooks")
    module, last = recorder.seen[-1]
    assert module is own.model.layers[0].mlp
    close(last[0], zoo.Reference(own).read(PAIRS.prompts[0, :5].tolist(), module, "outputs")[0])


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_calls_nested_inside_see_the_edit_as_on_a_loaded_model(name, tmp_path):
    own = original(name)
    own.save_pretrained(tmp_path)

    def nested(model):
        with torch.no_grad(), hw.edited(model, NO_HEAD, hw.Edit("L1.attn", hw.Zero())):
            table = hw.ablate(model, PAIRS, method="zero").to_frame()[["component", "effect"]]
            stream = hw.activations(model, PAIRS, "L1.resid_pre")
            with hw.ablated(model, "L0.mlp,L1H0", reference=PAIRS):
                inner = model(TOKENS)
            outer = model(TOKENS)
        after = hw.activations(model, PAIRS, "L1.resid_pre")
        return table, (stream, getattr(inner, "logits", inner), getattr(outer, "logits", outer), after)

    (table, tensors), (expected_table, expected) = nested(own), nested(hw.load_pretrained(tmp_path))
    table, expected_table = (each.set_index("component").sort_index() for each in (table, expected_table))
    pd.testing.assert_frame_equal(table, expected_table, atol=1e-4)
    close(tensors, expected)
    assert (table.effect.abs() > 1e-5).to_dict() == {name: name in ("L0H0", "L0H2", "L0H3") for name in table.index}
    reference = zoo.Reference(own)
    with without_head(own):
        close(tensors[0]["L1.resid_pre"][1, :8], reference.read(TOKENS[0].tolist(), reference.blocks[1])[0])


@pytest.mark.parametrize("wrap", [False, True])
@torch.no_grad()
def test_nested_edits_are_made_in_the_order_of_the_forward_pass(wrap):
    own = original("qwen3")
    model = open_model(own).module if wrap else own
    blocks = own.model.layers
    with (
        blocks[0].register_forward_pre_hook(lambda _, x: (x[0] * 3, *x[1:])),
        blocks[0].self_attn.register_forward_hook(lambda _, x, y: (y[0] * 0, *y[1:])),
        blocks[0].register_forward_pre_hook(lambda _, x: (x[0] * -2, *x[1:])),  # with no attention, this is resid_mid
    ):
        expected = own(TOKENS).logits
    with hw.edited(model, hw.Edit("L0.resid_mid", hw.Scale(-2))):  # noqa: SIM117
        with hw.edited(model, hw.Edit("L0.attn", hw.Zero()), hw.Edit("L0.resid_pre", hw.Scale(3))):
            found = model(TOKENS)
    close(getattr(found, "logits", found), expected)


@torch.no_grad()
def test_nested_edits_of_one_pattern_are_made_outermost_first():
    own = original("qwen3")
    first, second = hw.Edit("L0H1.pattern", hw.Scale(2)), hw.Edit("L0H1.pattern", torch.square)
    with hw.edited(own, first, second):
        expected = own(TOKENS).logits
    with hw.edited(own, first), hw.edited(own, second):
        close(own(TOKENS).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_edit_that_does_nothing_changes_nothing_whatever_the_settings(dtype):
    own, nothing = original("qwen3").to(dtype), hw.Edit("L0H1,L0H1.q,L1.resid_mid", hw.Scale(1.0))
    own.set_attn_implementation("sdpa")
    for length in (9, 3):
        own.generation_config.max_new_tokens = length
        with hw.edited(own, nothing):
            found, logits = own.generate(TOKENS), own(TOKENS).logits
        assert torch.equal(found, own.generate(TOKENS)) and found.shape[1] == TOKENS.shape[1] + length
        assert torch.equal(logits, own(TOKENS).logits)


def test_a_model_that_was_built_in_inference_mode():
    with torch.inference_mode():
        own = original("gpt2")
        with without_head(own):
            expected = own(TOKENS).logits
        with hw.edited(own, NO_HEAD):
            close(own(TOKENS).logits, expected)
            assert hw.ablate(own, PAIRS, components="L0H1", method="zero")["L0H1"] == 0


def test_a_copy_made_inside_is_not_edited():
    own = original("qwen3")
    with hw.edited(own, NO_HEAD, hw.Edit("L1H0.pattern", hw.Zero())):
        copied = copy.deepcopy(own)
    assert torch.equal(copied(TOKENS).logits, own(TOKENS).logits)


def test_gradients_reach_the_users_own_weights():
    own = original("gpt2")
    weight = own.transformer.h[0].attn.c_attn.weight
    with without_head(own):
        expected = torch.autograd.grad(own(TOKENS, labels=TOKENS).loss, weight)
    with hw.edited(own, NO_HEAD):
        close(torch.autograd.grad(own(TOKENS, labels=TOKENS).loss, weight), expected)


@torch.no_grad()
def test_hidden_states_show_the_edit_even_if_they_were_asked_for_before():
    own = original("qwen3")
    plain = own(TOKENS, output_hidden_states=True).hidden_states[1]
    with hw.edited(own, hw.Edit("L0.resid_post", hw.Scale(2))):
        close(own(TOKENS, output_hidden_states=True).hidden_states[1], 2 * plain)


@torch.no_grad()
def test_a_pattern_is_edited_under_fused_attention_and_the_model_is_left_as_found():
    own = original("qwen3")
    own.set_attn_implementation("sdpa")
    own(TOKENS, output_hidden_states=True)
    own.model.layers[0].register_forward_hook(lambda *_: None)

    def state():
        modules = [(set(vars(each)), [*each._forward_hooks], [*each._forward_pre_hooks]) for each in own.modules()]
        return modules, own.config._attn_implementation, own(TOKENS).logits.tolist()

    before = state()
    with without_head(own):
        expected = own(TOKENS).logits
    edits = hw.Edit("L0H1.pattern", hw.Zero()), hw.Edit("L0.resid_post", hw.Scale(1))
    with pytest.raises(KeyboardInterrupt), hw.edited(own, *edits):
        close(own(TOKENS).logits, expected)
        raise KeyboardInterrupt
    assert state() == before


@pytest.mark.parametrize("how", ["the model", "its forward"])
@torch.no_grad()
def test_a_compiled_model_is_analysed_and_edited(how):
    own = original("qwen3")
    plain = copy.deepcopy(own)
    if how == "the model":
        compiled = torch.compile(own, backend="eager")
    else:
        compiled, own.forward = own, torch.compile(own.forward, backend="eager")
    with warnings.catch_warnings(action="ignore"):
        before = compiled(TOKENS).logits
    found, expected = (hw.ablate(model, PAIRS, executor="hooks").to_frame() for model in (compiled, plain))
    pd.testing.assert_frame_equal(found, expected)
    with without_head(plain), hw.edited(compiled, NO_HEAD) as inside:
        assert inside is compiled
        close(compiled(TOKENS).logits, plain(TOKENS).logits)
        assert hw.ablate(compiled, PAIRS, components="L0H1", method="zero", executor="hooks")["L0H1"] == 0
    assert torch.equal(compiled(TOKENS).logits, before)


def test_a_site_that_is_not_where_it_seems_is_refused(monkeypatch):
    columns = taps._columns
    monkeypatch.setattr(taps, "_columns", lambda config, site, grouped: columns(config, site, grouped=not grouped))
    with (
        pytest.raises(hw.InputError, match=r"L0\.k cannot be edited among.*load_pretrained"),
        hw.edited(original("gpt2"), hw.Edit("L0H1.k", hw.Zero())),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilgpt2", "EleutherAI/pythia-70m"])
@torch.no_grad()
def test_a_published_model(name):
    own = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    kept = torch.arange(own.config.hidden_size) // 64 != 1
    with zoo.Reference(own).heads(0).register_forward_pre_hook(lambda _, x: x[0] * kept):
        expected = own.generate(**prompt, **GREEDY)
    everywhere = [hw.Edit(f"L{layer}.{kind}", hw.Scale(1)) for layer in range(6) for kind in (*"qkv", "pattern")]
    with hw.edited(own, NO_HEAD, everywhere):
        assert torch.equal(own.generate(**prompt, **GREEDY), expected)

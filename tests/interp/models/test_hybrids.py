"""Models whose layers differ, against plain torch hooks on Hugging Face's own modules."""

from contextlib import ExitStack

import pytest
import torch
import transformers

import headwise as hw
from interp.models.describe import describe
from interp.models.layers import Attention, Dense, Experts, OtherMixer
from interp.models.lens import major_version

pytestmark = pytest.mark.lens

CLEAN = torch.tensor([[3, 4, 5, 6, 7], [8, 9, 10, 11, 12], [13, 14, 15, 16, 17], [9, 7, 5, 3, 18]])
CORRUPT = CLEAN.index_fill(1, torch.tensor([2, 3]), 19)
RIGHT, WRONG = 20, 21
PAIRS = hw.Batch.from_tokens(CLEAN, [RIGHT] * 4, wrong=[WRONG] * 4, corrupt=CORRUPT)
HEADS = ["L1H0", "L1H1", "L3H0", "L3H1"]
WRITERS = [*HEADS, "L0.mixer", "L2.mixer", "L0.mlp", "L1.mlp", "L2.mlp", "L3.mlp"]
D_HEAD = 8
_MLPS = ("feed_forward", "mlp", "shared_mlp")
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "head_dim": D_HEAD,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]},
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4, "mamba_n_groups": 1}
FIELDS = {
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 4},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "expert_layer_period": 3,
        "expert_layer_offset": 0,
        "num_experts": 3,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
}


OTHERS = {
    "qwen3_5_moe_text": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 8},
    "qwen3_next": LINEAR | EXPERTS | {"shared_expert_intermediate_size": 8},
    "bamba": MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 32, "attention_out_multiplier": 0.5, "ssm_out_multiplier": 0.7},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope", "residual_multiplier": 0.4}
    | {"shared_intermediate_size": 8, "num_local_experts": 0, "num_experts_per_tok": 0},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1},
}


def built(model_type):
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=24,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
        **(FIELDS | OTHERS)[model_type],
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for name, gain in model.named_parameters():
            if name.endswith("norm.weight"):
                gain.data += 0.2 * torch.randn_like(gain)
    return model


@pytest.fixture(scope="module", params=["lfm2", "jamba", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def model(request):
    """Only layers 1 and 3 have attention. In Jamba, layers 0 and 3 have experts."""
    return built(request.param)


def child(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def hook(model, name, change):
    """A torch hook that replaces the named activation with `change` of it."""
    block = model.model.layers[int(name[1])]
    if name.endswith((".mixer", ".mlp")):
        module = child(block, *_MLPS) if name.endswith(".mlp") else child(block, "conv", "mamba", "linear_attn")
        return module.register_forward_hook(lambda _, __, output: change(output))
    index = int(name[3:].removesuffix(".q"))
    if name.endswith(".q"):  # after each head's query comes its gate
        return block.self_attn.q_norm.register_forward_pre_hook(
            lambda _, x: x[0].select_scatter(change(x[0][:, :, index]), 2, index)
        )
    if name[2] == "H":
        module = child(block.self_attn, "out_proj", "o_proj")
        columns = slice(index * D_HEAD, (index + 1) * D_HEAD)
    else:
        module = child(child(block, *_MLPS), "w2", "down_proj")
        columns = slice(index, index + 1)

    def replace_columns(_, inputs):
        value = inputs[0].clone()
        value[..., columns] = change(value[..., columns])
        return (value,)

    return module.register_forward_pre_hook(replace_columns)


@torch.no_grad()
def logit_diff(model, tokens, changes=()):
    with ExitStack() as stack:
        for name, change in changes:
            stack.enter_context(hook(model, name, change))
        logits = model(tokens).logits[:, -1]
    return float((logits[:, RIGHT] - logits[:, WRONG]).mean())


def drop_when_zeroed(model, *names):
    return logit_diff(model, CLEAN) - logit_diff(model, CLEAN, [(name, torch.zeros_like) for name in names])


def share_restored(model, name):
    seen = []
    clean = logit_diff(model, CLEAN, [(name, lambda value: seen.append(value.clone()) or value)])
    corrupt = logit_diff(model, CORRUPT)
    patched = logit_diff(model, CORRUPT, [(name, lambda _: seen[0])])
    return (patched - corrupt) / (clean - corrupt)


def effects(scores):
    return scores.to_frame().set_index("component").effect.to_dict()


def close(expected):
    return pytest.approx(expected, abs=2e-4, rel=1e-3)


def test_each_layer_is_described(model):
    layers = describe(model).layers
    assert [layer.mixer for layer in layers] == [OtherMixer(), Attention(2, 1, D_HEAD)] * 2
    if model.config.model_type == "jamba":
        assert [layer.mlp for layer in layers] == [Experts(3), Dense(32), Dense(32), Experts(3)]
    else:  # LFM2's MLPs are narrower than its config says
        assert {layer.mlp for layer in layers} == {
            Dense(child(child(model.model.layers[0], *_MLPS), "w2", "down_proj").in_features)
        }


def test_ablation(model):
    assert list(effects(hw.ablate(model, PAIRS))) == HEADS
    found = hw.ablate(model, PAIRS, components="all", method="zero")
    assert found.summary["executor"] == "hooks"
    assert effects(found) == close({name: drop_when_zeroed(model, name) for name in WRITERS})


def test_neurons_are_ranked_in_the_dense_layers(model):
    found = effects(hw.ablate(model, PAIRS, components="neurons", method="zero", screen=4))
    assert found == close({name: drop_when_zeroed(model, name) for name in found})
    assert len(found) >= 4


def test_patching(model):
    assert effects(hw.patch(model, PAIRS)) == close({name: share_restored(model, name) for name in HEADS})
    assert hw.patch(model, PAIRS, components="L2.mixer")["L2.mixer"] == close(share_restored(model, "L2.mixer"))
    assert list(effects(hw.patch(model, PAIRS, site="resid_mid")).values()) == close([1] * 4)


def test_measure_and_edited(model):
    names = ["L0.mixer", "L1H1", "L2N3", "L3.mlp"]
    edit = hw.Edit(names, hw.Zero())
    expected = drop_when_zeroed(model, *names)
    assert hw.measure(model, PAIRS, {"several": edit})["several"] == close(expected)
    with hw.edited(model, edit):
        edited = logit_diff(model, CLEAN)
    assert logit_diff(model, CLEAN) - edited == close(expected)


def test_a_report_leaves_nothing_out(model, tmp_path):
    report = hw.report(model, PAIRS, method="zero")
    report.save(tmp_path / "report.html")
    results = {result.title: result for result in report.results}
    assert list(results) == ["Ablation", "Attribution", "Patching", "Path patching", "Attention"]
    assert not [warning for result in report.results for warning in result.warnings if "left out" in warning.lower()]
    assert "left out:" not in (tmp_path / "report.html").read_text().lower()
    direct = effects(results["Attribution"])
    assert list(direct) == ["embed", *WRITERS, "bias"]
    assert sum(direct.values()) == close(logit_diff(model, CLEAN))
    assert list(effects(results["Attention"])) == HEADS


def test_a_head_of_a_layer_without_attention_is_refused(model):
    with pytest.raises(hw.InputError, match=r"it has L1H0 to L1H1, L3H0 to L3H1, .*Layer 2 has no attention"):
        hw.ablate(model, PAIRS, components="L2H0")


def test_a_model_with_no_attention_at_all():
    config = transformers.MambaConfig(vocab_size=24, hidden_size=16, num_hidden_layers=2, state_size=4)
    mamba = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert list(effects(hw.ablate(mamba, PAIRS, components="all", method="zero"))) == ["L0.mixer", "L1.mixer"]
    with pytest.raises(hw.InputError, match=r"no heads; it has L0\.mixer to L1\.mixer"):
        hw.ablate(mamba, PAIRS)


def test_a_query_is_edited_without_the_gate_beside_it():
    model = built("qwen3_5_text")
    assert hw.patch(model, PAIRS, components="L1H1.q")["L1H1.q"] == close(share_restored(model, "L1H1.q"))
    expected = logit_diff(model, CLEAN, [("L1H1.q", torch.zeros_like), ("L0.mixer", torch.zeros_like)])
    with hw.edited(model, hw.Edit("L1H1.q,L0.mixer", hw.Zero())):
        assert logit_diff(model, CLEAN) == close(expected)


@pytest.mark.parametrize(
    "model_type", [name if name == "falcon_h1" else pytest.param(name, marks=pytest.mark.slow) for name in OTHERS]
)
def test_heads_mixers_and_the_stream_after_them(model_type):
    model = built(model_type)
    if model_type == "lfm2_moe" and major_version() == 3:
        with pytest.raises(hw.InputError, match=r"TransformerLens 4\.5 can"):
            hw.ablate(model, PAIRS)
        return
    names = ["L1H1", "L0.mixer", "L2.mixer", "L1.mlp"]
    found = hw.ablate(model, PAIRS, components=names, method="zero")
    assert effects(found) == close({name: drop_when_zeroed(model, name) for name in names})
    assert list(effects(hw.patch(model, PAIRS, components="L0.resid_mid,L1.resid_mid")).values()) == close([1, 1])

    scale = getattr(model.config, "ssm_out_multiplier", getattr(model.config, "residual_multiplier", 1))
    vector = torch.linspace(-1, 1, 16)
    expected = logit_diff(model, CLEAN, [("L0.mixer", lambda output: output + vector / scale)])
    with hw.edited(model, hw.Edit("L0.mixer", hw.Add(vector))):
        assert logit_diff(model, CLEAN) == close(expected)
    with hw.edited(model, hw.Edit("L1.resid_mid", hw.Add(vector))):
        expected = logit_diff(model, CLEAN)
    with hw.edited(model, hw.Edit("L1.attn", hw.Add(vector))):
        assert logit_diff(model, CLEAN) == close(expected)
    if model_type.startswith("qwen"):
        assert sum(effects(hw.attribute(model, PAIRS, total=False)).values()) == close(logit_diff(model, CLEAN))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_qwen3_5_checkpoint_with_a_vision_tower_is_analysed_on_text(dtype, tmp_path):
    text = built("qwen3_5_text").bfloat16().float()
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    whole = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=tower)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.bfloat16().save_pretrained(tmp_path)
    model = hw.load_pretrained(tmp_path, dtype=dtype)
    text.model.rotary_emb = built("qwen3_5_text").model.rotary_emb  # whose frequencies were rounded
    assert effects(hw.ablate(model, PAIRS, method="zero")) == close(
        {each: drop_when_zeroed(text, each) for each in HEADS}
    )

    prompts = [[3, 4, 5], [8, 9, 10, 11, 12]]
    with hook(text, "L0.mixer", torch.zeros_like):
        alone = [
            text.generate(torch.tensor([row]), max_new_tokens=4, do_sample=False)[0, len(row) :] for row in prompts
        ]
    written = hw.generate(
        model, hw.Batch.from_tokens(prompts, [RIGHT] * 2), edits=hw.Edit("L0.mixer", hw.Zero()), max_tokens=4
    )
    assert written == [" ".join(map(str, row.tolist())) for row in alone]

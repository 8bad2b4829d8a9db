"""A config decides what may take a model, and a numerical check stands behind it."""

import sys
from functools import partial

import pandas as pd
import pytest
import torch
import transformer_lens
import transformers
import zoo
from zoo_table import LONGROPE_FAR, TABLE

from analyses.ablate import ablate_heads
from analyses.attribute import attribute
from analyses.patch import patch
from analyses.weights import qk_circuit, weights
from interp import Batch, InputError, load_pretrained
from interp.models.stray_fields import stray_fields

ROWS = [[3, 4, 5], [6, 7, 8], [9, 1, 2], [2, 7, 5]]
SHORT = Batch.from_tokens(ROWS, [1] * 4, corrupt=[row[::-1] for row in ROWS])


def hooked(**fields):
    shape = {"n_layers": 2, "d_model": 16, "n_ctx": 16, "d_head": 4, "d_vocab": 11, "d_mlp": 8, "act_fn": "relu"}
    config = transformer_lens.HookedTransformerConfig(**shape | fields, device="cpu", initializer_range=0.3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformer_lens.HookedTransformer(config)


def loaded(folder, model_type, **switches):
    zoo.original(zoo.config(model_type, **switches)).save_pretrained(folder)
    return load_pretrained(folder)


@pytest.mark.parametrize(
    ("fields", "cause", "refused"),
    [
        ({}, None, ()),
        ({"use_attn_scale": False, "positional_embedding_type": "rotary", "rotary_dim": 2}, None, ()),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx", ()),
        ({"positional_embedding_type": "shortformer"}, "shortformer", ()),
        ({"positional_embedding_type": "alibi"}, "alibi", ()),
        ({"positional_embedding_type": "rotary", "use_yarn_rope": True, "yarn_attention_factor": 1.3}, "yarn", ()),
        ({"clip_qkv": 100.0}, "clip_qkv", [weights]),
        ({"post_embedding_ln": True}, "post_embedding_ln", [weights]),
        ({"final_rms": True}, "final_rms", [weights, attribute]),
    ],
)
def test_a_hooked_transformer_is_judged_by_its_config(fields, cause, refused):
    """These examples are too short and too mild to show a window, a clip or a cap."""
    model = hooked(**fields)
    reason = ablate_heads(model, SHORT, heads="L0H0", method="zero").summary["executor_reason"]
    assert reason is None if cause is None else cause in reason
    for analysis in (weights, attribute):
        if analysis in refused:
            with pytest.raises(InputError, match=cause):
                analysis(model, SHORT)
        else:
            assert analysis(model, SHORT)["L1H1"] != 0


GEMMA_3 = {
    "use_local_attn": True,
    "window_size": 3,
    "attn_types": ["local", "global"],
    "normalization_type": "RMS",
    "use_normalization_before_and_after": True,
    "use_qk_norm": True,
    "attn_scores_soft_cap": 1.0,
    "output_logits_soft_cap": 2.0,
    "positional_embedding_type": "rotary",
    "rotary_dim": 4,
    "rotary_base_local": 10,
    "gated_mlp": True,
    "n_key_value_heads": 2,
}


def test_the_engine_follows_all_that_gemma_adds_to_a_hooked_transformer():
    model, rows = hooked(**GEMMA_3), [[*row, *row, 4] for row in ROWS]
    with torch.no_grad():
        for name, gain in model.named_parameters():
            gain += torch.linspace(-0.4, 0.4, gain.shape[-1]) * name.endswith(".w")
    data = Batch.from_tokens(rows, [1] * 4, wrong=[2] * 4, corrupt=[row[::-1] for row in rows])
    for analysis in (partial(patch, components="L0H1.q,L0H1.k,L1H2,L0.attn,L0.mlp"), attribute):
        found, expected = (analysis(model, data, executor=each).to_frame() for each in ("engine", "hooks"))
        pd.testing.assert_frame_equal(found, expected, atol=1e-4, rtol=1e-3)
    assert weights(model)["L1H1"] != 0


def test_an_unknown_field_of_a_hooked_transformer_is_named():
    model = hooked()
    model.cfg.attention_gate = 2
    with pytest.raises(InputError, match="attention_gate, which Headwise does not know"):
        ablate_heads(model, SHORT, method="zero", executor="engine")


class GatedLate(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x) * (self.config.late_gate if x.shape[1] > 20 else 1)


@pytest.mark.lens
def test_an_unknown_field_means_hooks_only_if_the_models_code_reads_it():
    """These examples are too short for the self-check to notice."""
    model = zoo.original(zoo.config("llama", late_gate=2))
    assert ablate_heads(model, SHORT, heads="L0H0", method="zero").summary["executor"] == "engine"
    model.model.layers[0].mlp.act_fn = GatedLate()
    model.model.layers[0].mlp.act_fn.config = model.config
    reason = ablate_heads(model, SHORT, heads="L0H0", method="zero").summary["executor_reason"]
    assert "late_gate, which Headwise does not know" in reason


@pytest.mark.lens
@pytest.mark.parametrize("name", ["gemma3-multimodal", "gpt-neo", "llama-yarn", "mpt", "phi3-longrope", "qwen2-window"])
def test_no_field_that_a_running_model_asks_for_is_stray(name, monkeypatch):
    model_type, switches, _ = TABLE[name]
    settings, asked = zoo.config(model_type, **switches), set()
    plain = transformers.PreTrainedConfig.__getattribute__

    def recording(config, field):
        if ".modeling_" in sys._getframe(1).f_globals["__name__"] and not field.startswith("_"):
            asked.add(field)
        return plain(config, field)

    with monkeypatch.context() as patched:
        patched.setattr(transformers.PreTrainedConfig, "__getattribute__", recording)
        model = zoo.original(settings)
        model(SHORT.prompts)
    assert len(asked) > 10
    assert stray_fields(model, asked | {"unread"}) - set(vars(getattr(settings, "vision_config", object))) == {"unread"}


def test_a_hooked_transformers_query_is_patched_after_a_norm_that_spans_heads():
    model = hooked(original_architecture="Olmo2ForCausalLM", positional_embedding_type="rotary", use_qk_norm=False)
    tokens, corrupt = SHORT.prompts, SHORT.corrupt
    clean = model.run_with_cache(tokens)[1]["blocks.0.attn.hook_rot_q"]

    def one_head(q, hook):
        return torch.where(torch.arange(4)[:, None] == 1, clean, q)

    logits = model.run_with_hooks(corrupt, fwd_hooks=[("blocks.0.attn.hook_rot_q", one_head)])
    found = patch(model, SHORT, components="L0H1.q", metric="logprob").to_frame().patched.item()
    assert found == pytest.approx(logits[:, -1].log_softmax(1)[:, 1].mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ("hook_embed", "not given the plain embedding"),
        ("blocks.1.attn.hook_attn_scores", "layer 1 scales its attention scores"),
        ("blocks.1.attn.hook_k", "the k of layer 1"),
        ("blocks.1.hook_attn_out", "the heads of layer 1"),
        ("ln_final.hook_normalized", "the logits"),
    ],
)
def test_weight_analysis_notices_what_no_field_says(hook, cause):
    model = hooked()
    model.add_hook(hook, lambda value, hook: value * 1.05)
    with pytest.raises(InputError, match=cause):
        qk_circuit(model, "L0H0")


@pytest.mark.lens
def test_the_engine_takes_longrope_only_while_its_switch_is_out_of_reach(tmp_path):
    model = loaded(tmp_path, "phi3", **LONGROPE_FAR)
    long = Batch.from_tokens([[token, *[5] * 310] for token in range(4)], [1] * 4)
    assert "longrope" in ablate_heads(model, long, heads="L0H0", method="zero").summary["executor_reason"]
    assert ablate_heads(model, SHORT, heads="L0H0", method="zero").summary["executor"] == "engine"
    with pytest.raises(InputError, match=r'the 300 after which LongRoPE.*executor="hooks"'):
        ablate_heads(model, SHORT, heads="L0H0", reference=long)


@pytest.mark.lens
@pytest.mark.parametrize(
    ("model_type", "field"), [("llama", "sliding_window"), ("gemma3_text", "attn_logit_softcapping")]
)
def test_a_field_that_this_familys_code_ignores_is_not_guessed_at(tmp_path, model_type, field):
    model = loaded(tmp_path, model_type, **{field: 1000 if field == "sliding_window" else 1000.0})
    assert field in ablate_heads(model, SHORT, heads="L0H0", method="zero").summary["executor_reason"]


@pytest.mark.lens
def test_the_users_own_bridge_of_a_classifier_is_refused():
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    original = zoo.original(zoo.config("gpt2"), "SequenceClassification")
    original.lm_head = torch.nn.Linear(zoo.WIDTH, zoo.VOCABULARY)  # the bridge looks for one
    model = build_bridge_from_module(original, architecture="GPT2LMHeadModel", hf_config=original.config)
    with pytest.raises(InputError, match="GPT2ForSequenceClassification"):
        ablate_heads(model, SHORT, method="zero")


@pytest.mark.lens
def test_opts_position_embeddings_are_drawn_from_position_zero(tmp_path):
    model = loaded(tmp_path, "opt", word_embed_proj_dim=zoo.WIDTH)
    table = zoo.original(zoo.config("opt", word_embed_proj_dim=zoo.WIDTH)).model.decoder.embed_positions
    vectors = table(torch.ones(1, 4, dtype=torch.long))[0]
    drawn = weights(model).figures["Position embeddings"].data[0].z
    assert drawn[0, 3] == pytest.approx(torch.cosine_similarity(vectors[0], vectors[3], 0).item(), abs=1e-6)

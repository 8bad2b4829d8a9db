"""On every architecture, each analysis agrees with plain torch hooks on Hugging Face's model, or refuses."""

from functools import cache
from statistics import fmean

import pytest
import torch
import zoo
from zoo import HEAD_1

import interp
from analyses.ablate import ablate
from analyses.attention import attention_patterns
from analyses.attribute import attribute
from analyses.circuit import check_circuit
from analyses.patch import patch
from analyses.weights import ov_circuit, qk_circuit, weights
from interp import Batch, InputError
from interp.models.describe import describe
from interp.models.graph import Graph

pytestmark = pytest.mark.lens


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


SHORT = {"original_max_position_embeddings": 8}
LONGROPE = rope("longrope", short_factor=[1.0] * 4, long_factor=[2.0, 3.0, 4.0, 5.0], **SHORT) | SHORT
LLAMA3 = rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
WINDOW = {"sliding_window": 8}
CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3}
FAR = {"original_max_position_embeddings": 300}
LONGROPE_FAR = (
    rope("longrope", short_factor=[1.0, 1.5, 2.0, 2.5], long_factor=[3.0] * 4, **FAR)
    | FAR
    | {"max_position_embeddings": 1200}
)
GEMMA_3 = WINDOW | {
    "query_pre_attn_scalar": 3,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
OPT_350M = {"word_embed_proj_dim": 16, "do_layer_norm_before": False}


def hooks(cause, *refused):
    """The model runs on hooks for this cause, so circuits are refused, and so are these analyses."""
    return dict.fromkeys(["circuit", "edge", *refused], cause)


BOTH, PARALLEL = ("attribute", "weights"), {"resid_mid": "no component"}
# The model type, its switches, and the analyses that must refuse, each with a word of its message. The rest must agree.
TABLE = {
    "gpt2": ("gpt2", {}, {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "reorder_and_upcast_attn": True}, {}),
    "gpt2-scaled-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, hooks("inverse_layer_idx")),
    "gpt2-unknown-field": ("gpt2", {"attention_gate": 2}, hooks("attention_gate", *BOTH)),
    "gpt-neo": ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 8}, {}),
    "gptj": ("gptj", {"rotary_dim": 4}, hooks("gptj") | PARALLEL),
    "bigcode": ("gpt_bigcode", {"multi_query": True}, {}),
    "neox-parallel": ("gpt_neox", rope("default", partial_rotary_factor=0.5), PARALLEL),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False}, {}),
    "llama-tied-llama3": ("llama", LLAMA3 | {"tie_word_embeddings": True, "attention_bias": True}, {}),
    "llama-linear": ("llama", rope("linear", factor=3.0), {}),
    "llama-dynamic": ("llama", rope("dynamic", factor=3.0), {}),
    "llama-yarn": ("llama", rope("yarn", factor=4.0, **SHORT), {}),
    "llama-mlp-bias": ("llama", {"mlp_bias": True}, hooks("mlp_bias")),
    "mistral": ("mistral", {"sliding_window": None}, {}),
    "mistral-window": ("mistral", WINDOW, {}),
    "mixtral": ("mixtral", {"num_local_experts": 3}, hooks("mixtral")),
    "qwen2": ("qwen2", {}, {}),
    "qwen2-window": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, {}),
    "qwen3-window": ("qwen3", WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "head_dim": 8}, {}),
    "qwen3": ("qwen3", {}, {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, hooks("smollm3")),
    "phi": ("phi", {}, PARALLEL),
    "phi3": ("phi3", {}, {}),
    "phi3-window": ("phi3", WINDOW, {}),
    "phi3-longrope-unreached": ("phi3", LONGROPE_FAR, {}),
    "phi3-longrope": ("phi3", LONGROPE, hooks("longrope")),
    "olmo": ("olmo", {}, {}),
    "olmo-clipped": ("olmo", {"clip_qkv": 1.5}, hooks("clip_qkv", "weights")),
    "olmo2": ("olmo2", {}, {}),
    "olmoe": ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2}, hooks("olmoe", "weights")),
    "gemma": ("gemma", {}, {}),
    "gemma2-capped": ("gemma2", CAPS | WINDOW, {}),
    "gemma3": ("gemma3_text", GEMMA_3 | {"final_logit_softcapping": 3.0}, {}),
    "gemma3-multimodal": ("gemma3", zoo.multimodal(**GEMMA_3), {}),
    "opt": ("opt", {"word_embed_proj_dim": zoo.WIDTH}, hooks("'opt'")),
    "opt-350m": ("opt", OPT_350M, hooks("'opt'") | dict.fromkeys(BOTH, "do_layer_norm_before")),
    "bloom": ("bloom", {}, hooks("bloom", "weights")),
    "falcon": ("falcon", {"ffn_hidden_size": 24}, hooks("falcon") | PARALLEL),
    "mpt": ("mpt", {}, hooks("mpt")),
    "stablelm": ("stablelm", {"use_qkv_bias": True}, {}),
    "stablelm-parallel": ("stablelm", {"use_parallel_residual": True}, hooks("differ from the model's own") | PARALLEL),
    "starcoder2": ("starcoder2", WINDOW, {}),
    "granite-scaled-scores": ("granite", {"attention_multiplier": 0.2}, hooks("granite")),
    "granite-scaled-stream": ("granite", GRANITE, hooks("granite") | dict.fromkeys(BOTH, "_multiplier")),
}

# The windows and the original context are 8. Rows lie on both sides, and the wrong answers cross from one to the other.
CLEAN = [[3, 9, 4, 17, 5], [8, 21, 6, 30, 7, 11, 25, 13], [12, 5, 33, 9, 14, 28, 6, 19, 22, 10, 35, 4], [6, 31, 15, 20]]
CORRUPT = [[row[0], row[1] + 1, *row[2:-1], row[-1] + 2] for row in CLEAN]
RIGHT, WRONG = [[7], [16], [23], [38]], [[10, 4, 8, 15, 16, 23], [11, 3, 5, 7, 9, 12], [24], [5, 6]]
PAIRS = Batch.from_tokens(CLEAN, RIGHT, corrupt=CORRUPT)


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def patched(model, name):
    return patch(model, PAIRS, components=name, metric="logprob").to_frame().patched.item()


def mean_patched(reference, *where):
    return fmean(reference.patched(*row, *where) for row in zip(CLEAN, CORRUPT, RIGHT, strict=True))


def check_ablate(model, reference):
    def difference(**edits):
        rows = zip(CLEAN, RIGHT, WRONG, strict=True)
        return fmean(reference.logprob(p, a, **edits) - reference.logprob(p, w, **edits) for p, a, w in rows)

    scores = ablate(model, Batch.from_tokens(CLEAN, RIGHT, wrong=WRONG), components="L0H1,L1.mlp", method="zero")
    before, others = difference(), torch.arange(zoo.WIDTH) // 8 != 1
    assert scores.baseline == close(before)
    assert scores.summary["executor"] == ("hooks" if "circuit" in reference.refused else "engine")
    assert scores["L0H1"] == close(before - difference(inputs=[(reference.heads(0), lambda z: z * others)]))
    assert scores["L1.mlp"] == close(before - difference(outputs=[(reference.mlp(1), torch.zeros_like)]))


def check_patch(model, reference):
    assert patched(model, "L1H1") == close(mean_patched(reference, reference.heads(1), HEAD_1))


def check_query(model, reference):
    assert patched(model, "L0H1.q") == close(mean_patched(reference, *reference.query_of_head_1(0), "outputs"))


def check_resid_mid(model, reference):
    """All that follows reads this one stream, so patching it restores the clean run."""
    assert patched(model, "L0.resid_mid") == close(fmean(map(reference.logprob, CLEAN, RIGHT)))


def check_attribute(model, reference):
    def difference(logits):
        return close(fmean(float(row[7] - row[9]) for row in logits))

    scores = attribute(model, Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4), total=False)
    assert scores["L1H1"] == difference(reference.direct_logits(row, reference.heads(1), HEAD_1) for row in CLEAN)
    assert scores.to_frame().effect.sum() == difference(reference.uncapped_logits(row) for row in CLEAN)
    if hasattr(reference.mlp(1), "weight"):  # a mixture of experts has no one layer of neurons
        neuron = scores.tables["neurons"].set_index("component").effect["L1N3"]
        assert neuron == difference(reference.direct_logits(row, reference.mlp(1), 3) for row in CLEAN)


def check_attention(model, reference):
    found = attention_patterns(model, PAIRS, heads="L1H1")["L1H1"]
    for pattern, row in zip(found, CLEAN, strict=True):
        expected = reference.run(row, output_attentions=True).attentions[1][0, 1]
        torch.testing.assert_close(pattern[: len(row), : len(row)], expected, atol=2e-5, rtol=0)


def check_weights(model, reference):
    assert len(weights(model, heads="L1H1").to_frame()) == 2 * zoo.HEADS
    scores, effects = qk_circuit(model, "L1H1").AB, ov_circuit(model, "L1H1").AB
    if cap := getattr(reference.model.config, "attn_logit_softcapping", None):
        scores = cap * (scores / cap).tanh()
    assert float(scores[5, 5] - scores[5, 9]) == close(reference.score_gap(9, 5, 1))
    torch.testing.assert_close(effects[5] - effects[9], reference.copied_logits(5, 9, 1), atol=2e-4, rtol=0)


def check_circuit_(model, reference):
    """A circuit of all heads but one is the clean run with that head's output taken from the corrupt run."""
    heads = [f"L{layer}H{head}" for layer in range(2) for head in range(zoo.HEADS) if (layer, head) != (0, 1)]
    found = check_circuit(model, PAIRS, heads, metric="logprob")
    clean, corrupt = (fmean(map(reference.logprob, side, RIGHT)) for side in (CLEAN, CORRUPT))
    rows = zip(CORRUPT, CLEAN, RIGHT, strict=True)
    kept = fmean(reference.patched(*row, reference.heads(0), HEAD_1) for row in rows)
    assert found["circuit"] * (clean - corrupt) == close(kept - corrupt)


def check_edge(model, reference):
    """Without the one edge from L0H1 to L1H1's query, only that query sees the corrupt run's head."""
    names = Graph(describe(model)).names
    found = check_circuit(model, PAIRS, [name for name in names if name != "L0H1->L1H1.q"], metric="logprob")
    clean, corrupt = (fmean(map(reference.logprob, side, RIGHT)) for side in (CLEAN, CORRUPT))
    kept = fmean(reference.without_edge_to_query(*row) for row in zip(CLEAN, CORRUPT, RIGHT, strict=True))
    assert found["circuit"] * (clean - corrupt) == close(kept - corrupt)


CHECKS = {
    "ablate": check_ablate,
    "patch": check_patch,
    "query": check_query,
    "resid_mid": check_resid_mid,
    "attribute": check_attribute,
    "attention": check_attention,
    "weights": check_weights,
    "circuit": check_circuit_,
    "edge": check_edge,
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @cache
    def open_(name):
        model_type, switches, _ = TABLE[name]
        original, folder = zoo.original(zoo.config(model_type, **switches)), tmp_path_factory.mktemp(name)
        original.save_pretrained(folder)
        return interp.load_pretrained(folder), zoo.Reference(original, TABLE[name][2])

    return open_


@pytest.mark.parametrize("analysis", CHECKS)
@pytest.mark.parametrize("name", TABLE)
def test_an_analysis_agrees_with_torch_hooks_or_refuses(opened, name, analysis):
    model, reference = opened(name)
    if cause := TABLE[name][2].get(analysis):
        with pytest.raises(InputError, match=cause):
            CHECKS[analysis](model, reference)
    else:
        CHECKS[analysis](model, reference)

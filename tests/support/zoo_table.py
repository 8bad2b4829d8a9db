"""The architectures that are tested, with their switches, and the token rows that they all run."""

import zoo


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
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, **SHORT}
OLMO_3 = ALTERNATING | {
    "rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 10.0}, "full_attention": YARN}
}
GEMMA_4 = ALTERNATING | {
    "global_head_dim": 8,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS = ALTERNATING | LOCAL_EXPERTS | {"rope_parameters": YARN, "swiglu_limit": 1.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
# Llama's code reads none of these. TransformerLens, or Headwise in another family, would read all but the first three.
STRAYS = {"trainer_version": "2.1", "name": "tuned", "sliding_window_size": 4, "num_experts": 3, "n_embd": 7}
STRAYS |= {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3}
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
    "llama-stray-fields": ("llama", STRAYS, {}),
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
    "mixtral": ("mixtral", LOCAL_EXPERTS | WINDOW, {}),
    "gpt-oss": ("gpt_oss", GPT_OSS, {}),
    "qwen2": ("qwen2", {}, {}),
    "qwen2-window": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, {}),
    "qwen3-window": ("qwen3", WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "head_dim": 8}, {}),
    "qwen3": ("qwen3", {}, {}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 12, "norm_topk_prob": True}, {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}, hooks("smollm3")),
    "phi": ("phi", {}, PARALLEL),
    "phi3": ("phi3", {}, {}),
    "phi3-window": ("phi3", WINDOW, {}),
    "phi3-longrope-unreached": ("phi3", LONGROPE_FAR, {}),
    "phi3-longrope": ("phi3", LONGROPE, hooks("longrope")),
    "olmo": ("olmo", {}, {}),
    "olmo-clipped": ("olmo", {"clip_qkv": 1.5}, hooks("clip_qkv", "weights")),
    "olmo2": ("olmo2", {}, {}),
    "olmo3": ("olmo3", OLMO_3, {}),
    "olmoe": ("olmoe", EXPERTS, {}),
    "gemma": ("gemma", {}, {}),
    "gemma2-capped": ("gemma2", CAPS | WINDOW, {}),
    "gemma3": ("gemma3_text", GEMMA_3 | {"final_logit_softcapping": 3.0}, {}),
    "gemma3-multimodal": ("gemma3", zoo.multimodal(**GEMMA_3), {}),
    "gemma4": ("gemma4", zoo.gemma_4(**GEMMA_4), {"weights": "gemma4"}),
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

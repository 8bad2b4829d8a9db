"""The model types and config fields that we understand, in Hugging Face's configs and in TransformerLens's.

Hooks run a model's own code, so they need none of this. The engine, attribution and weight analysis redo some of its
arithmetic from the weights, and so take only a model whose every field is listed here.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from interp.models.families import FAMILIES

Use = Literal["engine", "attribution", "weights"]

EVERY_USE: tuple[Use, ...] = ("engine", "attribution", "weights")
_ENGINE: tuple[Use, ...] = ("engine",)
_ENGINE_AND_WEIGHTS: tuple[Use, ...] = ("engine", "weights")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ON_ENGINE = frozenset(FAMILIES)
_PLAIN_HEADS = frozenset(name for name, family in FAMILIES.items() if not family.value_norm) | _words(
    "arcee falcon gptj granite granitemoe jais2 ministral3 mpt opt qwen2_moe smollm3 t5"
)
GAIN_FROM_ONE = _words("qwen3_5_text qwen3_5_moe_text qwen3_next")
"""Off the engine, the model types whose norms add 1 to their stored gains."""
_PLAIN_SUM = _ON_ENGINE | _PLAIN_HEADS | GAIN_FROM_ONE | _words("apertus bitnet bloom jamba lfm2 xglm")

MODEL_TYPES: dict[Use, frozenset[str]] = {"engine": _ON_ENGINE, "weights": _PLAIN_HEADS, "attribution": _PLAIN_SUM}
"""Much of a Hugging Face model is in its code and in no field, so its `model_type` must be known too."""


@dataclass(frozen=True)
class Switch:
    """A field that rules out some uses, unless it is None or has one of the `plain` values."""

    stops: tuple[Use, ...]
    plain: Collection[object] = (False,)


SWITCHES: dict[str, Switch] = {
    # What a layer writes, and how the logits are read from the stream
    "apply_residual_connection_post_layernorm": Switch(EVERY_USE),
    "do_layer_norm_before": Switch(EVERY_USE, (True,)),
    "_remove_final_layer_norm": Switch(EVERY_USE),
    "residual_multiplier": Switch(EVERY_USE, (1,)),
    "logits_scaling": Switch(EVERY_USE, (1,)),
    "logit_scale": Switch(EVERY_USE, (1,)),
    "rmsnorm_uses_offset": Switch(EVERY_USE),
    "add_cross_attention": Switch(EVERY_USE),
    "pruned_heads": Switch(EVERY_USE, ({},)),
    "quantization_config": Switch(EVERY_USE),
    "quantization_method": Switch(EVERY_USE),
    "load_in_4bit": Switch(EVERY_USE),
    "per_layer_head_dim": Switch(EVERY_USE),
    "per_layer_num_key_value_heads": Switch(EVERY_USE),
    "is_audio_model": Switch(EVERY_USE),
    "is_audio_seq2seq": Switch(EVERY_USE),
    "is_visual_model": Switch(EVERY_USE),
    "is_multimodal": Switch(EVERY_USE),
    "is_stateful": Switch(EVERY_USE),
    # What a head reads, and how it scores
    "embedding_multiplier": Switch(_ENGINE_AND_WEIGHTS, (1,)),
    "scale_embedding": Switch(_ENGINE_AND_WEIGHTS),
    "post_embedding_ln": Switch(_ENGINE_AND_WEIGHTS),
    "clip_qkv": Switch(_ENGINE_AND_WEIGHTS, ()),
    "qk_layernorm": Switch(_ENGINE_AND_WEIGHTS),
    "qk_ln": Switch(_ENGINE_AND_WEIGHTS),
    "qk_norm_after_rope": Switch(_ENGINE_AND_WEIGHTS),
    "scale_attn_weights": Switch(_ENGINE_AND_WEIGHTS, (True,)),
    "softmax_scale": Switch(_ENGINE_AND_WEIGHTS),
    # What only the engine lacks
    "scale_attn_by_inverse_layer_idx": Switch(_ENGINE),
    "attention_multiplier": Switch(_ENGINE),
    "use_attention_sinks": Switch(_ENGINE),
    "is_causal": Switch(_ENGINE, (True,)),
    "alibi": Switch(_ENGINE),
    "mlp_bias": Switch(_ENGINE),
    "num_experts": Switch(_ENGINE),
    "num_local_experts": Switch(_ENGINE),
    "use_bidirectional_attention": Switch(_ENGINE, (False, "vision")),
    # dynamic starts only past the context
    "rope_type": Switch(_ENGINE, ("default", "linear", "llama3", "dynamic", "yarn", "longrope", "proportional")),
    "rope_interleaved": Switch(_ENGINE),
    "rotary_interleaved_cos_sin": Switch(_ENGINE),
    "no_rope_layers": Switch(_ENGINE),
    "llama_4_scaling_beta": Switch(_ENGINE),
    "use_yarn_rope": Switch(_ENGINE),
    "use_dynamic_ntk_rope": Switch(_ENGINE),
    "use_logn_attn": Switch(_ENGINE),
}

BRIDGE_SWITCHES: dict[str, Switch] = {
    "use_normalization_before_and_after": Switch(EVERY_USE),
    "use_qk_norm": Switch(_ENGINE_AND_WEIGHTS),
    "attn_scores_soft_cap": Switch(_ENGINE_AND_WEIGHTS, (-1, 0)),
    "output_logits_soft_cap": Switch(_ENGINE, (-1, 0)),
    "rotary_base_local": Switch(_ENGINE),
}
"""The engine follows these in a `HookedTransformer`. A bridge may ignore them."""

MIXTURE_SWITCHES: dict[str, Switch] = dict.fromkeys(("num_experts", "num_local_experts"), Switch(()))
"""In a family whose experts the engine runs, these rule out nothing."""

OF_FAMILIES = {
    "sliding_window": "windowed",
    "window_size": "windowed",
    "attn_logit_softcapping": "caps_scores",
    "final_logit_softcapping": "caps_logits",
}
"""Fields that only some families' code reads, each with the member of `Family` that says so."""

_ATTENTION_LAYERS = _words("full_attention sliding_attention")
LAYER_TYPES: dict[Use, frozenset[str]] = {
    "engine": _ATTENTION_LAYERS,
    "weights": _ATTENTION_LAYERS,
    "attribution": _ATTENTION_LAYERS | _words("conv linear_attention mamba"),  # it needs only what a mixer writes
}

LENS_ARCHITECTURES: dict[str, tuple[Use, ...]] = {
    "Olmo2ForCausalLM": EVERY_USE,
    "Olmo3ForCausalLM": EVERY_USE,
    "OlmoeForCausalLM": _ENGINE_AND_WEIGHTS,
}
"""A `HookedTransformer` places norms differently under these values of `original_architecture`, with no other sign."""

_READ = _words(
    """
    vocab_size d_vocab d_vocab_out hidden_size n_embd n_embed d_model word_embed_proj_dim
    num_hidden_layers n_layer n_layers num_layers num_decoder_layers max_position_embeddings n_positions n_ctx
    max_seq_len num_attention_heads attention_heads n_head n_heads num_heads num_key_value_heads n_key_value_heads
    num_kv_heads multi_query head_dim d_head d_kv ungroup_grouped_query_attention
    intermediate_size n_inner d_mlp d_ff ffn_dim ffn_hidden_size expansion_ratio attn_only gated_mlp is_gated_act
    hidden_act activation activation_function act_fn dense_act_fn feed_forward_proj
    normalization_type norm_type uses_rms_norm final_rms layer_norm_folding layer_norm_elementwise_affine
    eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon rms_norm_eps
    attention_bias attention_out_bias bias enable_bias no_bias qkv_bias use_bias use_qkv_bias
    tie_word_embeddings scale_decoder_outputs is_encoder_decoder is_decoder attention_dir use_attn_scale attn_scale
    use_parallel_residual parallel_attn parallel_attn_mlp new_decoder_architecture num_ln_in_parallel_attn
    positional_embedding_type learned_pos_emb relative_attention_max_distance relative_attention_num_buckets
    rope_theta rotary_base rotary_emb_base rotary_dim rotary_pct rope_pct partial_rotary_factor rotary_adjacent_pairs
    type factor low_freq_factor high_freq_factor original_max_position_embeddings rotary_scaling_factor
    use_NTK_by_parts_rope NTK_by_parts_low_freq_factor NTK_by_parts_high_freq_factor NTK_by_parts_factor
    NTK_original_ctx_len model_type original_architecture architecture layer_types
    hidden_activation query_pre_attn_scalar
    per_layer_config attention_k_eq_v num_kv_shared_layers use_double_wide_mlp enable_moe_block top_k_experts
    expert_intermediate_size hidden_size_per_layer_input vocab_size_per_layer_input
    image_token_id video_token_id audio_token_id
    """
)
"""Their whole effect is in a model's `config` and `tensors`: sizes, names, weights and rotary frequencies."""

_DETAILS = _words(
    """
    use_sliding_window max_window_layers use_local_attn attn_types attention_types attention_layers
    _sliding_window_pattern sliding_window_pattern no_rope_layer_interval alibi_bias_max train_seq_length
    attention_factor beta_fast beta_slow mscale mscale_all_dim truncate short_factor long_factor
    yarn_factor yarn_attention_factor yarn_beta_fast yarn_beta_slow yarn_original_max_position_embeddings
    yarn_truncate yarn_global_attn_only
    experts_per_token num_experts_per_tok norm_topk_prob decoder_sparse_step mlp_only_layers moe_intermediate_size
    shared_expert_intermediate_size swiglu_alpha swiglu_limit
    full_attn_idxs conv_L_cache conv_bias conv_dim conv_dim_out conv_use_xavier_init block_auto_adjust_ff_dim block_dim
    block_ff_dim block_ffn_dim_multiplier block_multiple_of block_norm_eps block_use_swiglu block_use_xavier_init
    block_mlp_init_scale block_out_init_scale
    attn_layer_offset attn_layer_period expert_layer_offset expert_layer_period mamba_conv_bias mamba_d_conv
    mamba_d_state mamba_dt_rank mamba_expand mamba_proj_bias use_mamba_kernels use_mambapy use_associative_scan
    full_attention_interval linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads mrope_section mrope_interleaved
    """
)
"""They only tune a window, a switch or a model type that is judged above."""

_INERT = _words(
    """
    _name_or_path name_or_path transformers_version architectures model_name tokenizer_name tokenizer_class
    trust_remote_code auto_map prefix id2label label2id num_labels problem_type n_params
    dtype torch_dtype device n_devices init_device use_cache return_dict output_attentions
    output_hidden_states output_router_logits chunk_size_feed_forward pretraining_tp
    slow_but_exact reorder_and_upcast_attn attention_softmax_in_fp32 scale_attention_softmax_in_fp32
    attn_implementation attn_impl attn_type attn_uses_sequence_id prefix_lm
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id
    default_prepend_bos tokenizer_prepends_bos tokenizer_appends_eos default_padding_side top_k
    initializer_range initializer_factor init_std init_mode init_weights seed gradient_checkpointing
    embedding_fraction from_checkpoint checkpoint_index checkpoint_label_type checkpoint_value
    dropout dropout_rate attention_dropout activation_dropout hidden_dropout classifier_dropout embed_dropout
    embedding_dropout resid_dropout residual_dropout attn_pdrop emb_pdrop embd_pdrop resid_pdrop layerdrop
    router_aux_loss_coef router_jitter_noise
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
    use_attn_result use_split_qkv_input use_attn_in use_hook_mlp_in use_hook_tokens
    mlp_type interleaved seq_length rotary split_attention_weights
    """
)
"""Labels, precision, and settings of training and generation. For leftovers, see `stray_fields.py`."""

KNOWN = _READ | _DETAILS | _INERT | {*SWITCHES, *BRIDGE_SWITCHES, *OF_FAMILIES}

"""Configs as their authors write them, and the manual's table of models."""

import json

import model_table
import pytest
from zoo_table import TABLE

from benchmarks import configs
from interp.models.fields import MODEL_TYPES

SMALL = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
WRITTEN = {
    "gemma2": {"head_dim": 8, "sliding_window": 6, "sliding_window_size": 6, "hidden_act": "gelu_pytorch_tanh"},
    "phi3": {"partial_rotary_factor": 0.75, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False},
    "mistral": {"rope_theta": 1e6, "torch_dtype": "bfloat16", "unsloth_version": "2024.8", "num_beam_groups": 1},
}


@pytest.mark.lens
@pytest.mark.parametrize(
    "model_type", ["gemma2", *(pytest.param(name, marks=pytest.mark.slow) for name in list(WRITTEN)[1:])]
)
def test_a_config_with_leftovers_gets_the_engine(model_type, tmp_path):
    path = tmp_path / "published.json"
    path.write_text(json.dumps({"model_type": model_type} | SMALL | WRITTEN[model_type]))
    executor, gaps = configs.gaps(*configs.built(path, tmp_path), *configs.prompts(path))
    assert executor == "engine"
    assert gaps == pytest.approx(dict.fromkeys(["ablation", "patching", "attribution", "circuit"], 0), abs=1e-4)


def test_the_table_of_models_is_current():
    assert model_table.page() == model_table.PAGE.read_text("utf-8"), "run python tests/support/model_table.py"
    assert {TABLE[row][0] for row in model_table.MODELS} == {model_type for model_type, _, _ in TABLE.values()}
    uses = {"circuit": "engine", "weights": "weights", "attribute": "attribution"}
    for model_type, (_, analyses) in model_table.ON_HOOKS.items():
        assert {analysis for analysis, use in uses.items() if model_type in MODEL_TYPES[use]} == set(analyses)

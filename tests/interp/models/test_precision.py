"""Weights stored in half precision give the results of float32, and are never copied whole."""

import copy
import json
import shutil
from functools import cache
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import zoo
from zoo_table import CLEAN, CORRUPT, TABLE

import headwise as hw
from analyses.cli.opened import OpenedModel
from analyses.cli.parser import parser_for
from interp.backends.choice import choose_backend
from interp.backends.engine import weights as engine_weights
from interp.models import memory_check, precision
from interp.models.opening import open_model

pytestmark = pytest.mark.lens

PAIRS = hw.Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4, corrupt=CORRUPT)
ANALYSES = {
    "ablate": lambda model: hw.ablate(model, PAIRS, components="all", metric="logprob"),
    "hooks": lambda model: hw.patch(model, PAIRS, site="v", executor="hooks"),
    "screen": lambda model: hw.patch(model, PAIRS, screen=2),
    "neurons on hooks": lambda model: hw.patch(model, PAIRS, components="neurons", screen=2, executor="hooks"),
    "attribute": lambda model: hw.attribute(model, PAIRS),
    "circuit": lambda model: hw.find_circuit(model, PAIRS, validation=PAIRS, steps=1, exact=2),
    "weights": hw.weights,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, dtype):
        folder, (model_type, switches, _) = tmp_path_factory.mktemp(name), TABLE[name]
        zoo.original(zoo.config(model_type, **switches)).to(getattr(torch, dtype)).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(autouse=True)
def _as_in_a_large_model(monkeypatch):
    monkeypatch.setattr(precision, "_STRIP", 300)
    monkeypatch.setattr(engine_weights, "_WORTH_COPYING", 0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("gpt2", "float16"), ("gemma3", "bfloat16"), ("olmo2", "bfloat16"), ("neox-parallel", "float16")],
)
def test_every_analysis_gives_the_results_of_float32(saved, name, dtype):
    whole, half = (hw.load_pretrained(saved(name, dtype), dtype=each) for each in ("float32", dtype))
    assert {weight.dtype for weight in half.original_model.parameters()} == {getattr(torch, dtype)}
    for label, analysis in ANALYSES.items():
        expected, found = analysis(whole), analysis(half)
        assert found.summary["executor"] == expected.summary["executor"] and found.warnings == expected.warnings
        tables = (each.to_frame().sort_values("component", ignore_index=True) for each in (found, expected))
        pd.testing.assert_frame_equal(*tables, atol=1e-4, rtol=1e-3, obj=label)
    assert ANALYSES["ablate"](half).summary["executor"] == "engine"


@pytest.mark.parametrize("name", ["qwen3", "mixtral", "bloom"])
def test_the_models_own_calls_compute_in_float32(saved, name):
    tokens, found = torch.tensor([CLEAN[1]]), []
    for dtype in (torch.float32, torch.bfloat16):
        model = hw.load_pretrained(saved(name, "bfloat16"), dtype=dtype)
        with torch.no_grad(), hw.edited(model, hw.Edit("L0H1", hw.Scale(-2))):
            found.append([model(tokens), model.original_model.generate(tokens, max_new_tokens=3, do_sample=False)])
    torch.testing.assert_close(found[1], found[0], atol=1e-5, rtol=0)


def test_t5_in_half_precision(family):
    data = hw.Batch.from_tokens([[2]] * 2, [7, 8], source=[[4, 5, 6], [9, 8, 7]])
    rounded = copy.deepcopy(family("t5").original).bfloat16()
    expected, found = (
        hw.ablate(each, data, components="enc.L0H1,dec.L1.mlp") for each in (copy.deepcopy(rounded).float(), rounded)
    )
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "float32"), ("qwen3", "float32"), ("gemma3", "bfloat16")])
def test_the_engine_holds_no_matrix_of_its_own(saved, name, dtype):
    model = hw.load_pretrained(saved(name, dtype), dtype=dtype)
    weights = choose_backend(model, PAIRS, "engine").weights
    matrices = [x for x in weights.tensors.values() if x.ndim > 1] + [x for xs in weights.unfused.values() for x in xs]
    theirs = {weight.untyped_storage().data_ptr() for weight in model.original_model.parameters()}
    assert len(matrices) > 8 and all(matrix.untyped_storage().data_ptr() in theirs for matrix in matrices)


def test_a_backward_pass_keeps_no_widened_weight():
    weight, kept = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)).bfloat16(), []
    x = torch.linspace(-1, 1, 96).view(3, 32).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        results = [precision.widened_linear(x, weight, None), precision.contracted("ti,oi->to", x, weight)]
    assert {saved.dtype for saved in kept} == {torch.bfloat16}
    for result in results:
        (gradient,) = torch.autograd.grad(result.square().sum(), x)
        torch.testing.assert_close(gradient, 2 * x @ weight.float().T @ weight.float(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("stored", "asked"), [("float32", "bfloat16"), ("float16", "bfloat16")])
def test_rounding_a_checkpoint_is_said_in_every_result(saved, stored, asked):
    model = hw.load_pretrained(saved("qwen3", stored), dtype=asked)
    for result in (hw.ablate(model, PAIRS), hw.weights(model)):
        assert any(f"rounded to {asked}" in text and f'dtype="{stored}"' in text for text in result.warnings)
    assert hw.ablate(model, PAIRS).summary["dtype"] == asked


@pytest.mark.parametrize(
    ("stored", "said", "expected"),
    [("bfloat16", "bfloat16", "bfloat16"), ("float32", "float32", "float32"), ("float32", "bfloat16", "float32")],
)
def test_a_command_keeps_the_checkpoints_own_precision(saved, stored, said, expected, tmp_path):
    folder = shutil.copytree(saved("qwen3", stored), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": said}))
    model = open_model(OpenedModel.open(str(folder), parser_for("ablate").parse_args(["MODEL"])).model)
    assert model.dtype == getattr(torch, expected) and not model.warnings


def test_a_model_that_cannot_fit_is_refused_from_its_config_alone(tmp_path, monkeypatch):
    shape = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 128256}
    zoo.config("llama", **shape, num_attention_heads=32, num_key_value_heads=8, head_dim=128).save_pretrained(tmp_path)
    monkeypatch.setattr(memory_check.psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    for free, remedy in ((20e9, 'With dtype="bfloat16" it needs 17.1 GB'), (8e9, "smaller model")):
        monkeypatch.setattr(memory_check.psutil, "virtual_memory", lambda free=free: SimpleNamespace(available=free))
        with pytest.raises(hw.InputError, match=f"8 billion parameters.*33.1 GB.*{remedy}"):
            hw.load_pretrained(tmp_path)


def test_an_unknown_dtype_is_refused(saved):
    with pytest.raises(hw.InputError, match="choose from auto, float32, bfloat16, float16"):
        hw.load_pretrained(saved("qwen3", "bfloat16"), dtype=torch.int8)

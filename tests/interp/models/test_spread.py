"""A model on two GPUs gives the numbers of the same model on a CPU. Without two, pretend ones stand in."""

from contextlib import nullcontext
from functools import cache

import pandas as pd
import pytest
import torch
import transformers
import zoo
from pretend_gpu import pretend_gpu
from zoo_table import CLEAN, CORRUPT, TABLE

import headwise as hw
from interp.models.opening import open_model

pytestmark = pytest.mark.lens

gpus = nullcontext if torch.cuda.device_count() > 1 else pretend_gpu
PAIRS = hw.Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4, corrupt=CORRUPT)
ANALYSES = {
    "ablate": lambda model: hw.ablate(model, PAIRS, components="all", metric="logprob"),
    "hooks": lambda model: hw.patch(model, PAIRS, site="v", executor="hooks"),
    "screen": lambda model: hw.patch(model, PAIRS, components="neurons", screen=2),
    "attribute": lambda model: hw.attribute(model, PAIRS),
    "circuit": lambda model: hw.find_circuit(model, PAIRS, validation=PAIRS, steps=1, exact=2),
    "explain": lambda model: hw.explain(model, PAIRS[1]),
    "lens": lambda model: hw.lens(model, PAIRS),
    "weights": hw.weights,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name, dtype="float32"):
        """The folder, and a map that puts the model's last layer and all that follows on the second GPU."""
        folder, (model_type, switches, _) = tmp_path_factory.mktemp(name), TABLE[name]
        original = zoo.original(zoo.config(model_type, **switches)).to(getattr(torch, dtype))
        original.save_pretrained(folder)
        prefix = original.base_model_prefix
        device_map = {name: 0 if original.config.tie_word_embeddings else 1 for name, _ in original.named_children()}
        del device_map[prefix]
        place = 0
        for name, part in original.base_model.named_children():
            if isinstance(part, torch.nn.ModuleList):
                device_map |= {f"{prefix}.{name}.{n}": int(n == len(part) - 1) for n in range(len(part))}
                place = 1
            else:
                device_map[f"{prefix}.{name}"] = place
        return folder, device_map

    return save


def assert_same(found, expected, label, tolerance=1e-4):
    assert found.summary.get("executor") == expected.summary.get("executor") and found.warnings == expected.warnings
    tables = (each.to_frame().sort_values("component", ignore_index=True) for each in (found, expected))
    pd.testing.assert_frame_equal(*tables, atol=tolerance, rtol=1e-3, obj=label)


@pytest.mark.parametrize(
    ("name", "dtype", "chosen"),
    [
        ("qwen3", "bfloat16", ["ablate", "hooks"]),
        pytest.param("gpt2", "float32", ANALYSES, marks=pytest.mark.slow),
        pytest.param("gemma3", "bfloat16", ANALYSES, marks=pytest.mark.slow),
        pytest.param("mixtral", "bfloat16", ["ablate", "attribute"], marks=pytest.mark.slow),
    ],
)
def test_every_analysis(saved, name, dtype, chosen):
    folder, device_map = saved(name, dtype)
    whole = hw.load_pretrained(folder)
    expected = {label: ANALYSES[label](whole) for label in chosen}
    with gpus():
        model = hw.load_pretrained(folder, dtype="auto", device_map=device_map)
        assert {str(weight.device) for weight in model.original_model.parameters()} == {"cuda:0", "cuda:1"}
        found = {label: ANALYSES[label](model) for label in chosen}
    for label in chosen:
        assert_same(found[label], expected[label], label, 1e-4 if dtype == "float32" else 5e-4)  # in two terms


def test_the_users_own_model_is_analysed_and_edited_and_left_as_it_was(saved):
    folder, device_map = saved("qwen3")
    edit = hw.Edit("L1H1,L0H0", hw.Resample(PAIRS[1].corrupted()))

    def results(device, **placement):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **placement)
        scores = ANALYSES["ablate"](model)
        with torch.no_grad(), hw.edited(model, edit, data=PAIRS[1]):
            return scores, model(PAIRS[1].prompts.to(device)).logits.cpu()

    expected, expected_logits = results("cpu")
    with gpus():
        found, logits = results("cuda", device_map=device_map)
    assert_same(found, expected, "ablate")
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=0)


def test_no_kernel_from_the_hub_computes_for_an_analysis(saved):
    folder, _ = saved("qwen3")
    own = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pretend_gpu():
        for model in (hw.load_pretrained(folder, device="cuda"), own.to("cuda")):
            assert not open_model(model).inner.use_kernels


def test_a_model_goes_straight_to_its_gpu_whatever_the_host_has_free(saved, monkeypatch):
    monkeypatch.setattr("interp.models.memory_check._free_on_host", lambda: 0)
    with pretend_gpu():
        model = hw.load_pretrained(saved("qwen3")[0], device="cuda:1")
        assert hw.ablate(model, PAIRS, components="L0H0").summary["device"] == "cuda:1"
    with pretend_gpu(1000), pytest.raises(hw.InputError, match=r'free on cuda:0\. With device_map="auto"'):
        hw.load_pretrained(saved("qwen3")[0], device="cuda")


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"device_map": "even"}, "choose from auto, balanced"),
        ({"device_map": {"model": 0, "lm_head": "disk"}}, "'disk' is unknown"),
        ({"device_map": "auto", "device": "cuda:1"}, "not both"),
    ],
)
def test_a_bad_placement_is_refused(saved, placement, message):
    with gpus(), pytest.raises(hw.InputError, match=message):
        hw.load_pretrained(saved("qwen3")[0], **placement)

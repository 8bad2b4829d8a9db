"""Every public call gives the same numbers whatever torch's settings are, and leaves them as they were."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from interp.arithmetic import plain_torch
from interp.models.describe import describe


@contextmanager
def lower_precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference": torch.inference_mode,
    "no gradients": torch.no_grad,
    "tf32": lambda: lower_precision("high"),
    "bfloat16 products": lambda: lower_precision("medium"),
    "default dtype": lambda: default_dtype(torch.bfloat16),
    "default device": lambda: torch.device("meta"),
}
CALLS = {
    "ablate": lambda model, data: hw.ablate(model, data, components="all"),
    "hooks": lambda model, data: hw.ablate_heads(model, data, executor="hooks"),
    "neurons": lambda model, data: hw.patch(model, data, components="neurons", screen=3),
    "screen on hooks": lambda model, data: hw.patch(model, data, screen=2, executor="hooks"),
    "attribute": hw.attribute,
    "circuit": hw.find_circuit,
    "das": lambda model, data: hw.steer(model, data, method="das", steps=3, components="L0.resid_post"),
    "weights": lambda model, data: hw.weights(model),
}


def state():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.cuda.matmul.allow_tf32,
        torch.get_default_dtype(),
        torch.get_default_device(),
    )


def numbers(result):
    return result.to_frame().effect.tolist(), result.summary.get("executor")


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def data(model):
    return random_batch(describe(model), rows=24)


@pytest.mark.parametrize("call", CALLS)
def test_an_analysis_gives_the_same_numbers_and_restores_the_settings(call, model, data):
    expected = numbers(CALLS[call](model, data))
    for name, setting in SETTINGS.items():
        with setting():
            before = state()
            result = CALLS[call](model, data)
            assert state() == before, name
        assert numbers(result) == expected, name


@pytest.mark.parametrize("name", SETTINGS)
def test_the_model_runs_with_none_of_the_settings(name, model, data):
    """A CPU has no TF32 to change a number, so look at what a GPU would have been told."""
    plain, seen = state(), set()

    def metric(logits, batch):
        seen.add(state()[3:] + state()[:2])
        return logits[:, 0, 0]

    with SETTINGS[name]():
        hw.ablate_heads(model, data, metric=metric)
    assert seen == {plain[3:] + plain[:2]}


@pytest.mark.parametrize("name", SETTINGS)
def test_activations_training_and_means_in_edited_are_the_same(name, model, data):
    def results(setting):
        with setting():
            found = hw.activations(model, data, "L1.resid_post")["L1.resid_post"]
            run = hw.train("max-list", steps=3, pool=64)
            trained, loss = run.model, hw.evaluate(run, examples=20)
            editing = hw.edited(model, hw.Edit("L0.mlp", hw.Mean(data)))
            editing.__enter__()
        logits = model(data.prompts[:1, :3])
        editing.__exit__(None, None, None)
        return found.tolist(), [weight.tolist() for weight in trained.parameters()], str(loss), logits.tolist()

    assert results(SETTINGS[name]) == results(nullcontext)


@pytest.mark.lens
@pytest.mark.parametrize("call", CALLS)
def test_a_model_and_examples_that_were_made_in_inference_mode(call, family, ioi_file):
    import transformers

    tiny = family("gpt2")
    data = hw.read_prompts(ioi_file, tiny.model)
    expected = numbers(CALLS[call](tiny.model, data))
    with torch.inference_mode():
        own = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(tiny.folder))
        loaded, examples = hw.load_pretrained(tiny.folder), hw.read_prompts(ioi_file, tiny.model)
    weights = list(own.parameters())
    assert all(weight.is_inference() for weight in weights)
    for each in (own, loaded):
        effects, executor = numbers(CALLS[call](each, examples))
        assert effects == pytest.approx(expected[0], abs=1e-4) and executor == expected[1]
    assert all(now is before for now, before in zip(own.parameters(), weights, strict=True))


def test_a_backend_that_inherited_its_precision_still_does():
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.fp32_precision = "tf32"
    try:
        with plain_torch():
            assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


def test_the_settings_are_restored_after_an_error(model):
    with lower_precision("high"):
        with pytest.raises(hw.InputError):
            hw.ablate_heads(model, "no batch")
        assert torch.get_float32_matmul_precision() == "high"

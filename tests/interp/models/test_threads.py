"""Threads that share a model take turns, and each gets the numbers that it would get alone."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from own_models import PAIRS, TOKENS, original

import headwise as hw
from interp.models import turns
from interp.models.opening import open_model

pytestmark = pytest.mark.lens


def logits(model):
    output = model(TOKENS)
    return getattr(output, "logits", output).detach()


@pytest.fixture(params=["TransformerLens's", "Hugging Face's"])
def model(request):
    own = original("qwen3")
    return own if request.param == "Hugging Face's" else open_model(own).module


def test_analyses_and_edits_side_by_side(model):
    def ablation(rows, executor):
        found = hw.ablate(model, PAIRS[:rows], method="zero", executor=executor)
        return torch.tensor(found.to_frame().effect.tolist())

    def edited_logits(head):
        with hw.ablated(model, head, method="zero"):
            return logits(model)

    jobs = [(ablation, 4, "hooks"), (ablation, 2, "hooks"), (ablation, 3, "engine")]
    jobs += [(edited_logits, "L0H0"), (edited_logits, "L1H1")]
    alone = [function(*arguments) for function, *arguments in jobs]
    with ThreadPoolExecutor(4) as pool:
        together = [pool.submit(*job) for job in jobs * 3]
    torch.testing.assert_close([future.result() for future in together], alone * 3)


def test_a_plain_call_in_the_middle_of_another_threads_analysis_is_untouched(model):
    expected, seen = logits(model), []

    def meanwhile(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(logits, model).result())
        return x * 0

    hw.measure(model, PAIRS, {"edit": hw.Edit("L0.mlp", meanwhile)}, executor="hooks")
    torch.testing.assert_close(seen[-1], expected)


def test_a_thread_started_inside_edited_runs_the_edited_model(model):
    with hw.ablated(model, "L0H0", method="zero"), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(logits, model).result(), logits(model))


def test_a_long_wait_is_announced(model, monkeypatch):
    expected, announced = hw.activations(model, PAIRS, "L1.resid_post"), Event()
    monkeypatch.setattr(turns, "PATIENCE", 0.01)
    monkeypatch.setattr(turns.warnings, "warn", lambda text, *_, **__: "Still waiting" in text and announced.set())
    with ThreadPoolExecutor(1) as pool, hw.ablated(model, "L0H0", method="zero"):
        waiting = pool.submit(hw.activations, model, PAIRS, "L1.resid_post")
        assert announced.wait(60) and not waiting.done()
    torch.testing.assert_close(waiting.result(), expected)

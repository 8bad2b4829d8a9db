"""Generation on a ragged batch equals Hugging Face's own, token for token."""

import functools
import zlib

import numpy as np
import plain_generation as plain
import pytest
import torch
from own_models import original
from zoo import WIDTH
from zoo_table import CLEAN

import headwise as hw
from interp.backends.choice import choose_backend
from interp.backends.engine import kv_cache
from interp.measure.bind import bind
from interp.measure.generation import generate
from interp.measure.sampling import Sampling
from interp.models.tokens import unpadded

pytestmark = pytest.mark.lens

TOKENS = 8
BATCH = hw.Batch.from_tokens(CLEAN, [7] * 4)
OTHERS = CLEAN[1:] + CLEAN[:1]
SOURCE = hw.Batch.from_tokens(OTHERS, [7] * 4)
VECTORS = 2 * torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0))
UNIT = VECTORS[0] / VECTORS[0].norm()
STREAM, HEAD, ALL, LAST = "L0.resid_post", "L0H1", slice(None), slice(-1, None)

model_of = functools.cache(original)


def ids(model, edits=(), executor="engine", batch=BATCH, limit=TOKENS, **options):
    backend = choose_backend(model, batch, executor)
    return [unpadded(row) for row in generate(backend, batch, limit, bind(backend, batch, edits), **options)]


def noise(row, start, x):
    component = zlib.crc32(STREAM.encode())
    draws = [np.random.default_rng([3, component, row, start + at]).standard_normal(WIDTH) for at in range(len(x))]
    return x + 2 * torch.tensor(np.array(draws)).float()


def plain_hooks(name, model, row):
    end = len(CLEAN[row])
    generated, last = slice(end - 1, None), slice(end - 1, end)
    if name == "knockout":
        return plain.masked(model, generated, [1, end - 2])
    if name == "knockout everywhere":
        return plain.masked(model, ALL, [2])
    ends = torch.stack([plain.activation(model, STREAM, prompt)[-1] for prompt in CLEAN])
    theirs = ends.roll(-1, 0)[row]
    component, places, new = {
        "zero": (HEAD, ALL, torch.zeros_like),
        "scale": (HEAD, generated, lambda x: -3 * x),
        "add": (STREAM, ALL, lambda x: x + VECTORS[0]),
        "add each": (STREAM, generated, lambda x: x + VECTORS[row]),
        "mean": (STREAM, generated, lambda x: ends.mean(0)),
        "resample": (STREAM, last, lambda x: theirs),
        "project": (STREAM, ALL, lambda x: x - (x @ UNIT)[:, None] * UNIT),
        "swap": (STREAM, last, lambda x: x + ((theirs - x) @ VECTORS.pinverse()) @ VECTORS),
        "noise": (STREAM, generated, lambda x: noise(row, end - 1, x)),
        "own": (STREAM, slice(2, 3), torch.cos),
    }[name]
    return plain.changed(model, component, places, new)


EDITS = {
    "zero": hw.Edit(HEAD, hw.Zero()),
    "scale": hw.Edit(HEAD, hw.Scale(-3), "generated"),
    "add": hw.Edit(STREAM, hw.Add(VECTORS[0])),
    "add each": hw.Edit(STREAM, hw.Add(VECTORS), "generated"),
    "mean": hw.Edit(STREAM, hw.Mean(), "generated"),
    "resample": hw.Edit(STREAM, hw.Resample(SOURCE), "last"),
    "project": hw.Edit(STREAM, hw.Project(UNIT)),
    "swap": hw.Edit(STREAM, hw.Project(VECTORS, source=SOURCE), "last"),
    "noise": hw.Edit(STREAM, hw.Noise(2, seed=3), "generated"),
    "own": hw.Edit(STREAM, torch.cos, 2),
    "knockout": hw.Edit("L0H1.pattern,L1H1.pattern", hw.Knockout([1, -2]), "generated"),
    "knockout everywhere": hw.Edit("L0H1.pattern,L1H1.pattern", hw.Knockout([2])),
}


@pytest.mark.parametrize("name", EDITS)
def test_every_operation_equals_plain_hooks_past_a_sliding_window(name):
    model = model_of("qwen3-window")
    expected = [plain.written(model, CLEAN[row], plain_hooks(name, model, row), TOKENS) for row in range(4)]
    assert ids(model, [EDITS[name]]) == ids(model, [EDITS[name]], "hooks") == expected
    assert expected != ids(model)


@pytest.mark.parametrize("name", ["gpt-neo", "neox-parallel", "gemma2-capped", "gemma3"])
def test_other_families_with_a_cache_that_must_grow(name, monkeypatch):
    monkeypatch.setattr(kv_cache, "_SPARE", 2)
    model = model_of(name)
    assert ids(model) == [plain.written(model, prompt, [], TOKENS) for prompt in CLEAN]


def test_rows_stop_at_each_end_token_of_the_generation_settings_as_they_now_are():
    model = original("mistral-window")
    free = ids(model)
    model.generation_config.eos_token_id = [free[0][1], free[2][3]]
    stopped = ids(model, [EDITS["add each"]]), ids(model)
    assert stopped[0] == [plain.written(model, CLEAN[n], plain_hooks("add each", model, n), TOKENS) for n in range(4)]
    assert stopped[1] == [plain.written(model, prompt, [], TOKENS) for prompt in CLEAN]
    assert len({len(row) for row in stopped[1]}) > 1


def test_a_sample_depends_on_its_seed_and_row_and_not_on_its_chunk(monkeypatch):
    model, twice = model_of("qwen3-window"), BATCH[[0, 1, 2, 3, 0]]
    together = ids(model, batch=twice, sampling=Sampling(1.0, seed=1))
    assert together[0] != together[4]
    assert together != ids(model, batch=twice, sampling=Sampling(1.0, seed=2))
    assert ids(model, sampling=Sampling(1.0, top_k=1)) == ids(model)
    monkeypatch.setattr("interp.measure.generation._LOGITS_AT_ONCE", 1)
    assert together == ids(model, batch=twice, sampling=Sampling(1.0, seed=1))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [0.1, 0.5, 0.25, 0.15]),
        (Sampling(0.5), [0.1**2, 0.5**2, 0.25**2, 0.15**2]),
        (Sampling(1.0, top_k=3), [0, 0.5, 0.25, 0.15]),
        (Sampling(1.0, top_p=0.7), [0, 0.5, 0.25, 0]),
    ],
)
def test_samples_follow_the_distribution(sampling, weights):
    logits = torch.tensor([0.1, 0.5, 0.25, 0.15]).log().expand(3000, 4)
    shares = sampling.choose(logits, torch.arange(3000), 1).bincount(minlength=4) / 3000
    assert shares.tolist() == pytest.approx((np.array(weights) / sum(weights)).tolist(), abs=0.025)

"""Everything gives on CUDA what it gives on the CPU. Without a GPU, a pretend one stands in."""

from contextlib import nullcontext

import command_lines
import pandas as pd
import pytest
import torch
import zoo
from models import random_batch, random_model, trials
from pretend_gpu import pretend_gpu
from zoo_table import CLEAN, CORRUPT, TABLE

import interp
import tasks
from analyses.ablate import ablate, ablated, prune_heads
from analyses.attention import attention
from analyses.attribute import attribute
from analyses.circuit import find_circuit
from analyses.patch import patch
from analyses.weights import weights
from interp.backends.choice import choose_backend
from interp.backends.engine import distinct, forward
from interp.devices import memory_budget
from interp.edits.operations import Resample
from interp.measure.bind import bind
from interp.measure.metrics import LOGPROB
from interp.measure.sweep import sweep
from interp.models.describe import describe
from interp.models.sites import components

gpu = nullcontext if torch.cuda.is_available() else pretend_gpu

MODELS = {
    "decoder": {},
    "one head": {"n_heads": 1},
    "rotary": {
        "n_heads": 4,
        "n_key_value_heads": 2,
        "positional_embedding_type": "rotary",
        "rotary_adjacent_pairs": True,
    },
    "encoder-decoder": {"architecture": "encoder-decoder", "summary": True},
    "classifier": {"architecture": "classifier", "d_vocab_out": 2, "positional_embedding_type": "alibi"},
}
ANALYSES = {
    "mean": lambda model, batch: ablate(model, batch, components="all", metric="kl"),
    "resample": lambda model, batch: ablate(model, batch, method="resample", positions=-1, metric="accuracy"),
    "hooks": lambda model, batch: ablate(model, batch, method="zero", executor="hooks"),
    "prune": prune_heads,
    "stream": lambda model, batch: patch(model, batch, site="resid_pre", by_position=True),
    "pattern": lambda model, batch: patch(model, batch, site="pattern"),
    "path": lambda model, batch: patch(model, batch, to="dec.L1H0.v" if batch.source is not None else "L1H0.v"),
    "screen": lambda model, batch: patch(model, batch, screen=2),
    "attribute": attribute,
    "attention": attention,
    "circuit": lambda model, batch: find_circuit(model, batch, removal_pairs=0),
    "mask": lambda model, batch: find_circuit(model, batch, method="mask", mask_steps=2, exact=1, removal_pairs=0),
    "weights": weights,
}
CASES = [
    (model, analysis)
    for model in MODELS
    for analysis in ANALYSES
    if model in ("decoder", "encoder-decoder") or analysis in ("mean", "stream", "attribute")
    if (model, analysis) != ("encoder-decoder", "mask")
]


@pytest.fixture(autouse=True)
def _share_prefixes(monkeypatch):
    monkeypatch.setattr(distinct, "_GATHERING", -1)


def by_name(scores):
    """Rounding decides the order of effects that are equal on paper."""
    return scores.to_frame().sort_values("component", kind="stable", ignore_index=True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "analysis"), CASES)
def test_an_analysis(kind, analysis):
    model = random_model(**MODELS[kind])
    batch = random_batch(describe(model), rows=8, answer=1 if kind == "classifier" else 2)
    expected = ANALYSES[analysis](model, batch)
    with gpu():
        found = ANALYSES[analysis](model.to("cuda"), batch)
        assert analysis == "weights" or found.summary["device"].startswith("cuda")
        assert found.summary.get("executor") == expected.summary.get("executor")
    pd.testing.assert_frame_equal(by_name(found), by_name(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("gemma3", "bfloat16"), ("gemma2-capped", "float32"), ("olmo2", "float16")]
)
def test_a_family_in_its_own_precision(name, dtype, tmp_path):
    model_type, switches, _ = TABLE[name]
    zoo.original(zoo.config(model_type, **switches)).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    batch, chosen = (
        interp.Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4, corrupt=CORRUPT),
        ("mean", "screen", "attribute", "circuit"),
    )

    # Loaded beforehand: the pretend device has no meta device, on which Transformers builds a model.
    model = interp.load_pretrained(tmp_path, dtype=dtype)

    def results(device):
        model.to(device)
        found = [ANALYSES[analysis](model, batch) for analysis in chosen]
        assert {(each.summary["executor"], each.summary["device"][:3]) for each in found} == {("engine", device[:3])}
        return found

    expected = results("cpu")
    with gpu():
        found = results("cuda")
    for ours, theirs in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(by_name(ours), by_name(theirs), atol=2e-4, rtol=1e-3)


def test_a_pretrained_model_ablated_for_a_while(family):
    tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])

    def logits(device):
        model = interp.load_pretrained(family("gpt2").folder, device=device)
        with torch.no_grad(), ablated(model, "L0H1", reference=interp.Batch.from_tokens(tokens, [1, 2])):
            return model(tokens.to(device)).cpu()

    expected = logits("cpu")
    with gpu():
        found = logits("cuda")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "prompt", "settings"),
    [
        ("addition", "491+112", {"dropout": 0.1, "bucket": True}),
        ("modular", "5+7=", {"layers": 2, "tied": True}),
        ("is-sorted", "3 9 1", {}),
    ],
)
def test_a_task_from_training_to_a_report(task, prompt, settings, tmp_path):
    def results(device):
        run = tasks.train(task, steps=3, pool=64, batch_size=16, device=device, out=tmp_path / device, **settings)
        assert (
            command_lines.command("patch")(
                [str(tmp_path / device), "--examples", "8", "--device", device, "--out", str(tmp_path)]
            )
            == 0
        )
        answers = tasks.generate(run, prompt, beam=1 if task == "is-sorted" else 3, device=device)
        return run.history.train_loss.tolist(), answers, tasks.evaluate(run, examples=20, device=device).wrong

    losses, *expected = results("cpu")
    with gpu():
        found = results("cuda")
    assert list(found) == [pytest.approx(losses, abs=1e-3), *expected]


@pytest.mark.parametrize("kind", MODELS)
def test_the_layers_of_a_replay_never_wait_for_the_device(kind, monkeypatch):
    model, block, waited = random_model(**MODELS[kind]), forward.block, []
    batch = random_batch(describe(model))
    edits = trials(components(describe(model), "z"), Resample(batch.corrupted()))
    with pretend_gpu() as traffic:
        waits = traffic.waits
        executor = choose_backend(model.to("cuda"), batch, "engine")

        def watched(*arguments):
            before, result = len(waits), block(*arguments)
            waited.append(waits[before:])
            return result

        monkeypatch.setattr(forward, "block", watched)
        totals = []
        for copies in (1, 5):
            waits.clear()
            sweep(executor, batch, edits * copies, [LOGPROB])
            totals.append(len(waits))
    assert waited and not any(waited)
    assert totals[0] == totals[1] > 0  # nor does any single edit


EDITS = {
    "mean": lambda batch, number: interp.Mean(),
    "resample": lambda batch, number: Resample(batch.corrupted()),
    "add": lambda batch, number: interp.Add(torch.full((len(batch), 4), float(number))),
    "project": lambda batch, number: interp.Project(torch.arange(4.0) + number),
}


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_waits_and_uploads_do_not_grow_with_the_number_of_edits(kind, executor):
    model = random_model(d_head=4)
    batch = random_batch(describe(model))
    totals = []
    with pretend_gpu() as traffic:
        backend = choose_backend(model.to("cuda"), batch, executor)
        for count in (2, 2, 10):  # the first also checks the hooks
            edits = [interp.Edit(f"L{n % 2}H0", EDITS[kind](batch, n), -1) for n in range(count)]
            kinds = traffic.waits, traffic.uploads, traffic.pinned_uploads
            for calls in kinds:
                calls.clear()
            sweep(backend, batch, [[edit] for edit in bind(backend, batch, edits)], [LOGPROB])
            totals.append([sorted(calls) for calls in kinds])
    assert totals[1] == totals[2] and all(totals[1])


def test_chunks_follow_free_memory():
    rooms = []
    for gigabytes in (1, 10, 160):
        with pretend_gpu(gigabytes * 2**30):
            rooms.append(memory_budget(torch.device("cuda")))
    assert rooms == pytest.approx([0.6, 6, 96])


def test_the_pretend_gpu_keeps_cudas_rules():
    with pretend_gpu() as traffic:
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        beyond = there.to("cuda:1")
        for mistake in (lambda: there + here, lambda: here[there.long()], lambda: there + beyond, (there * 2).numpy):
            with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
                mistake()
        assert (there[here.long()] + here[0]).cpu().numpy().tolist() == [2, 2, 2]
        here.to("cuda"), torch.tensor([1], device="cuda"), there[[0, 1]], there[0], there[1:]
    assert traffic.waits == ["cpu"]
    assert traffic.uploads == ["__getitem__", "to", "tensor", "__getitem__"]

import json
import math

import pandas as pd
import pytest
import torch

import tasks
from analyses.studies import fourier
from analyses.studies.__main__ import main
from analyses.studies.fourier import Cycle
from interp.errors import InputError
from tasks.modular import Modular

P = 13
OPS = ["add", "sub", "mul", "div"]


def setting(op):
    task = Modular(op, P, form="numbers")
    return task, Cycle.of(task)


def angle(cycle, frequency):
    """Of each token on the cycle; zero for the others."""
    angles = 2 * math.pi * frequency * torch.arange(len(cycle)) / len(cycle)
    return torch.zeros(P + 2).index_copy(0, cycle.order, angles)


@pytest.fixture(scope="module")
def run():
    return tasks.train("modular", op="div", p=P, form="numbers", steps=30, eval_every=30)


@pytest.mark.parametrize("op", OPS)
def test_the_operation_adds_places_on_its_cycle(op):
    task, cycle = setting(op)
    assert sorted(cycle.order.tolist()) == list(range(op in ("mul", "div"), P))
    i, j = torch.cartesian_prod(*[torch.arange(len(cycle))] * 2).T
    expected = cycle.order[(i + cycle.sign * j) % len(cycle)]
    assert task.apply(cycle.order[i].numpy(), cycle.order[j].numpy()).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("task", "message"),
    [(Modular(), "form=numbers"), (Modular("pow", form="numbers"), "op=pow"), (Modular("mul", 9, 1, "numbers"), "p=9")],
)
def test_a_task_without_a_cycle_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        Cycle.of(task)


@pytest.mark.parametrize("op", ["add", "div"])
def test_waves_wired_into_an_embedding_are_measured_kept_and_removed(op):
    _, cycle = setting(op)
    strong, weak = 2 * (angle(cycle, 2) + 1).cos()[:, None], angle(cycle, 5).sin()[:, None]
    rows = 7 + strong + weak
    assert cycle.spectrum(rows).tolist() == pytest.approx([0, 0.8, 0, 0, 0.2, 0], abs=1e-5)
    on_cycle = torch.isin(torch.arange(P + 2), cycle.order)[:, None]
    for part, left in (("restricted", 7 + strong), ("excluded", 7 + weak)):
        torch.testing.assert_close(cycle.filtered_rows(rows, [2], part), left.where(on_cycle, rows))


def test_a_neuron_has_the_frequency_wired_into_it():
    _, cycle = setting("mul")
    two, five, six = (angle(cycle, frequency)[:P] for frequency in (2, 5, 6))
    neurons = [(two[:, None] - two).cos() + two.sin() + 3, (two[:, None] + five).cos() + five.cos(), six.cos(), 0.1]
    spectra = cycle.neuron_spectra(torch.stack([torch.zeros(P, P) + neuron for neuron in neurons], -1))
    expected = [[0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0.5, 0], [0, 0, 0, 0, 0, 1], [math.nan] * 6]
    torch.testing.assert_close(spectra, torch.tensor(expected), equal_nan=True)


@pytest.mark.parametrize("op", OPS)
def test_filtered_logits_are_a_regression_on_the_waves_of_the_answer(op):
    _, cycle = setting(op)
    logits = torch.randn(P, P, P + 2, generator=torch.Generator().manual_seed(0))
    a, b = torch.cartesian_prod(cycle.order, cycle.order).T
    phases = [angle(cycle, key)[a] + cycle.sign * angle(cycle, key)[b] for key in (1, 4)]
    waves = torch.stack([wave(phase) for phase in phases for wave in (torch.cos, torch.sin)], 1)
    fitted = waves @ torch.linalg.lstsq(waves, logits[a, b]).solution
    for part, values in (("restricted", logits[a, b].mean(0) + fitted), ("excluded", logits[a, b] - fitted)):
        torch.testing.assert_close(cycle.filtered_logits(logits, [1, 4], part), logits.index_put((a, b), values))


def test_key_frequencies_are_those_wired_into_the_unembedding(run):
    cycle, weights = Cycle.of(run.task), fourier.weights_of(run)
    columns = [angle(cycle, 2).cos(), angle(cycle, 5).sin(), 0.1 * angle(cycle, 3).cos(), torch.ones(P + 2)]
    weights.tensors["unembed.weight"] = torch.stack(columns, 1).repeat(1, 32)
    assert fourier.key_frequencies(cycle, weights) == [2, 5]


def test_the_table_of_logits_gives_the_evaluated_accuracy_and_loss(run):
    logits = fourier.logit_table(run.task, fourier.weights_of(run))
    for split in ("train", "test"):
        evaluation = tasks.evaluate(run, split=split)
        hits = fourier.score(run.task, logits, split)[1].values
        assert (hits.sum(), hits.size) == (evaluation.examples - evaluation.wrong, evaluation.examples)
    assert fourier.score(run.task, logits, "train")[0] == pytest.approx(run.history.train_loss.iloc[-1], rel=1e-3)


@pytest.mark.lens
def test_the_tables_hold_what_transformer_lens_computes(run, tmp_path):
    run.save(tmp_path)
    logits, cache = tasks.load(tmp_path).model.run_with_cache(torch.tensor([run.task.encode("5/7=")]))
    weights = fourier.weights_of(run)
    neurons = fourier.neuron_table(run.task, weights)
    torch.testing.assert_close(fourier.logit_table(run.task, weights)[5, 7], logits[0, -1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(neurons[5, 7], cache["blocks.0.mlp.hook_post"][0, -1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [[], ["--set", "op=add", "layers=2", "p=7"]])
def test_a_quick_grokking_study_claims_nothing(settings, tmp_path):
    assert main(["grokking", "--quick", "--out", str(tmp_path), *settings]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "none is shown to fit its training data" in page and "has not generalised" in page
    assert "holds" not in set(pd.read_csv(tmp_path / "claims.csv").verdict)
    assert ("discrete logarithms" in page) == (not settings)
    edits, delay = pd.read_csv(tmp_path / "ablations.csv"), pd.read_csv(tmp_path / "delay.csv")
    assert edits[edits.edit == "nothing"].accuracy.tolist() == pytest.approx(delay["test accuracy"].tolist())


def test_a_quick_modular_study_does_not_beat_its_baseline(tmp_path):
    assert main(["modular", "--quick", "--seeds", "1", "--out", str(tmp_path)]) == 0
    assert pd.read_csv(tmp_path / "baseline.csv")[["op", "baseline"]].to_numpy().tolist() == [
        ["add", 0.9774],
        ["sub", 0.9555],
    ]
    assert "One seed is too few to tell whether the baseline is beaten" in (tmp_path / "report.html").read_text()
    assert main(["modular", "--quick", "--seeds", "1", "--out", str(tmp_path), "--set", "p=7", "op=mul"]) == 0
    assert "Beside the baseline" not in json.loads((tmp_path / "summary.json").read_text())["sections"]


@pytest.mark.slow
def test_division_groks_and_its_key_frequencies_do_the_work(tmp_path):
    assert main(["grokking", "--seeds", "1", "--out", str(tmp_path)]) == 0
    delay, edits = (
        pd.read_csv(tmp_path / "delay.csv").iloc[0],
        pd.read_csv(tmp_path / "ablations.csv", index_col="edit"),
    )
    assert delay["validation accuracy then"] < 0.5 and delay["generalised at step"] >= 2 * delay["fitted at step"]
    assert delay["test accuracy"] >= 0.999 and set(pd.read_csv(tmp_path / "claims.csv").verdict) == {"holds"}
    assert edits.accuracy["embedding, only key frequencies"] >= 0.99
    assert edits.accuracy["embedding, key frequencies removed"] < 0.05

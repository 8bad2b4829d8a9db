"""Division modulo 97 is memorised first and understood later; then a few Fourier frequencies do all the work."""

from collections.abc import Mapping, Sequence
from typing import Any, cast, get_args

import pandas as pd
import torch

from analyses.studies import fourier
from analyses.studies.claims import Claim, Support, claims_section
from analyses.studies.common import TRAIN_LONGER, behaviour, span, training_curves
from analyses.studies.fourier import Cycle, Part
from analyses.studies.lab import Lab
from analyses.studies.samples import from_counts
from interp.backends.engine.weights import Weights
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Figure, Table
from interp.report.words import counted, listed, number, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.modular import Modular
from tasks.registry import configure
from tasks.training.evaluation import evaluate
from tasks.training.runs import Run
from tasks.training.trainer import EVALUATED

SETTINGS: dict[str, Any] = {"op": "div", "form": "numbers"}
FITTED = 0.99
GENERALISED = 0.999
"""The training accuracy, and the validation accuracy, between which the delay is measured."""
TUNED = 0.85
"""A neuron is tuned to a frequency that holds this share of its variance."""

_EDITS = {"restricted": "only key frequencies", "excluded": "key frequencies removed"}
_SPARSE = Claim(
    "the embedding uses a few frequencies",
    "The share of its variance in the strongest fifth of the frequencies",
    0.6,
    "Remove those from the embedding: the drop in test accuracy",
    0.5,
)
_NEURONS = Claim(
    "most neurons compute one frequency each",
    f"The share of active neurons with {TUNED:.0%} of their variance at one frequency",
    0.5,
    "Remove the key frequencies from the logits: the drop in test accuracy",
    0.5,
)


def study(lab: Lab) -> list[Section]:
    settings = SETTINGS | ({"p": 23} if lab.quick else {})
    task = cast(Modular, configure("modular", settings | dict(lab.settings))[0])
    cycle = Cycle.of(task)
    runs = {seed: lab.train("modular", seed, **settings) for seed in lab.seeds}
    weights = {seed: fourier.weights_of(run) for seed, run in runs.items()}
    keys = {seed: fourier.key_frequencies(cycle, weights[seed]) for seed in runs}
    first = lab.seeds[0]
    return [
        _delay(runs),
        claims_section(runs.values(), lambda run: _evidence(task, cycle, fourier.weights_of(run))),
        _spectra(task, cycle, weights[first], keys[first], first),
        _ablations(task, cycle, weights, keys),
        _progress(task, cycle, runs[first], keys[first]),
    ]


def _evidence(task: Modular, cycle: Cycle, weights: Weights) -> Support:
    def accuracy(logits: torch.Tensor) -> Effects:
        return fourier.score(task, logits, "test")[1]

    shares, places = cycle.spectrum(weights.tensors["embed.W_E"]).topk(max(1, len(cycle.frequencies) // 5))
    without = fourier.filtered_weights(cycle, weights, [cycle.frequencies[n] for n in places.tolist()], "excluded")
    logits = fourier.logit_table(task, weights)
    tuned = _neurons(task, cycle, weights)[0].share >= TUNED
    filtered = cycle.filtered_logits(logits, fourier.key_frequencies(cycle, weights), "excluded")
    return {
        _SPARSE: (float(shares.sum()), accuracy(logits).less(accuracy(fourier.logit_table(task, without)))),
        _NEURONS: (float(tuned.mean()), accuracy(logits).less(accuracy(filtered))),
    }


def _delay(runs: Mapping[int, Run]) -> Section:
    evaluations = {seed: evaluate(run) for seed, run in runs.items()}
    table = pd.DataFrame(
        {"seed": seed, **_milestones(run.history), "test accuracy": evaluations[seed].accuracy}
        for seed, run in runs.items()
    ).astype({"fitted at step": "Int64", "validation accuracy then": float, "generalised at step": "Int64"})
    delayed = table[[_is_delayed(run, len(runs)) for run in runs.values()]]
    finding = f"Of {counted(len(table), 'seed')}, none is shown to fit its training data first and generalise later."
    if len(delayed):
        finding = (
            f"On {len(delayed)} of {counted(len(table), 'seed')}, training accuracy reaches {FITTED:.0%} at step "
            f"{span(delayed['fitted at step'])}, with validation accuracy at "
            f"{span(delayed['validation accuracy then'], percent)}, and validation accuracy reaches "
            f"{GENERALISED:.1%} only at step {span(delayed['generalised at step'])}."
        )
    finding += f" Final test accuracy is {span(table['test accuracy'], percent)}."
    weakest = min(runs, key=lambda seed: evaluations[seed].accuracy)
    warnings = []
    if evaluations[weakest].accuracy < FITTED:
        warnings.append(f"Seed {weakest} has not generalised, so its frequencies may explain nothing. {TRAIN_LONGER}")
    caption = f"Steps are those at which a run was evaluated. The predictions and errors below are of seed {weakest}."
    views = [
        *training_curves({f"seed {seed}": run for seed, run in runs.items()}, log_x=True),
        Table("The delay", table, caption),
        *behaviour(runs[weakest], evaluations[weakest]),
    ]
    summary = {"task": repr(runs[weakest].task), "lowest_test_accuracy": evaluations[weakest].accuracy}
    return Section("Grokking", finding, views, warnings, summary, {"delay": table})


def _is_delayed(run: Run, seeds: int) -> bool:
    """Whether it generalised in the end, and clearly had not when it fitted its training data."""
    fitted, accuracy, generalised = _milestones(run.history).values()
    if fitted is None or generalised is None or generalised <= fitted:
        return False
    examples = len(run.task.data("validation", EVALUATED))
    return bool(verdicts.judge(from_counts([round(accuracy * examples)], [examples]), seeds).below(FITTED).item())


def _milestones(history: pd.DataFrame) -> dict[str, Any]:
    fitted = history[history.train_accuracy >= FITTED]
    general = history[history.validation_accuracy >= GENERALISED]
    return {
        "fitted at step": next(iter(fitted.step), None),
        "validation accuracy then": next(iter(fitted.validation_accuracy), None),
        "generalised at step": next(iter(general.step), None),
    }


def _spectra(task: Modular, cycle: Cycle, weights: Weights, keys: Sequence[int], seed: int) -> Section:
    table = _weight_spectra(cycle, weights)
    held = table[table.frequency.isin(keys) & (table.weights == "embedding")].share.sum()
    basis = "the numbers themselves"
    if cycle.generator:
        basis = f"discrete logarithms to base {cycle.generator}"
    finding = (
        f"Over {basis}, seed {seed} has {len(keys)} key frequencies of {len(cycle.frequencies)}: {listed(keys)}. "
        f"They hold {percent(held)} of the embedding's variance."
    )
    rule = "A key frequency is one with more than an even share of the map from the last layer's neurons to the logits."
    views = [figures.bars(f"Spectrum over {basis}", table, x="frequency", y="share", by="weights", caption=rule)]
    if cycle.generator:
        plain = _weight_spectra(Cycle(torch.arange(task.p), cycle.sign), weights)
        most = plain[plain.weights == "embedding"].share.nlargest(len(keys)).sum()
        finding += f" Over the numbers themselves, the {len(keys)} strongest hold {percent(most)}."
        views.append(
            figures.bars("Spectrum over the numbers themselves", plain, x="frequency", y="share", by="weights")
        )
    neurons, figure = _neurons(task, cycle, weights)
    tuned = int(((neurons.share >= TUNED) & neurons.frequency.isin(keys)).sum())
    active = counted(len(neurons), "active neuron")
    finding += f" Of {active}, {tuned} have {TUNED:.0%} or more of their variance at one key frequency."
    summary = {"seed": seed, "key_frequencies": list(keys), "generator": cycle.generator, "embedding_share": held}
    tables = {"spectrum": table, "neurons": neurons}
    return Section("Frequencies", finding, [*views, figure], summary=summary, tables=tables)


def _weight_spectra(cycle: Cycle, weights: Weights) -> pd.DataFrame:
    maps = {"embedding": weights.tensors["embed.W_E"], "neurons to logits": fourier.readout(weights)}
    return pd.concat(
        pd.DataFrame({"weights": name, "frequency": cycle.frequencies, "share": cycle.spectrum(rows).numpy()})
        for name, rows in maps.items()
    )


def _neurons(task: Modular, cycle: Cycle, weights: Weights) -> tuple[pd.DataFrame, Figure]:
    spectra = pd.DataFrame(cycle.neuron_spectra(fourier.neuron_table(task, weights)).numpy(), columns=cycle.frequencies)
    spectra = spectra.dropna()
    table = pd.DataFrame({"frequency": spectra.idxmax(axis=1), "share": spectra.max(axis=1)}).rename_axis("neuron")
    table = table.sort_values(["frequency", "share"], ascending=[True, False])
    figure = figures.heatmap(
        "Spectrum of each neuron",
        spectra.loc[table.index].T,
        x=[""] * len(table),
        y=cycle.frequencies,
        x_title="neurons, by their strongest frequency",
        y_title="frequency",
        value_title="share of variance",
        limit=1,
        signed=False,
        caption="Activations of the last layer at =, over every pair of operands. Constant neurons are left out.",
    )
    return table.reset_index(), figure


def _ablations(task: Modular, cycle: Cycle, weights: Mapping[int, Weights], keys: Mapping[int, list[int]]) -> Section:
    rows = []
    for seed, whole in weights.items():
        logits = fourier.logit_table(task, whole)
        edits = {"nothing": logits}
        for part in get_args(Part):
            edited = fourier.filtered_weights(cycle, whole, keys[seed], part)
            edits[f"embedding, {_EDITS[part]}"] = fourier.logit_table(task, edited)
            edits[f"logits, {_EDITS[part]}"] = cycle.filtered_logits(logits, keys[seed], part)
        for edit, found in edits.items():
            loss, accuracy = fourier.score(task, found, "test")
            share, low, high = accuracy.table.loc[0, ["effect", "low", "high"]]
            row = {"seed": seed, "key frequencies": " ".join(map(str, keys[seed])), "edit": edit}
            rows.append(row | {"accuracy": share, "low": low, "high": high, "loss": loss})
    table = pd.DataFrame(rows)
    whole_model = table[table.edit == "nothing"].accuracy
    kept = table[table.edit == f"embedding, {_EDITS['restricted']}"].accuracy
    removed = table[table.edit == f"embedding, {_EDITS['excluded']}"].accuracy
    finding = (
        f"Test accuracy is {span(whole_model, percent)} as trained, {span(kept, percent)} with only the key "
        f"frequencies in the embedding, and {span(removed, percent)} without them. Chance is {percent(1 / task.p)}."
    )
    caption = "On the test split. An edit of the embedding runs the model again; one of the logits filters its output."
    if cycle.generator:
        a, b = task.operands(task.data("test", task.p**2).prompts.numpy())
        caption += (
            f" Zero has no logarithm and is not edited, so the {percent((a * b == 0).mean())} of examples that hold "
            "it can stay right."
        )
    drawn = table.assign(seed=[f"seed {seed}" for seed in table.seed])
    views = [figures.bars("Accuracy", drawn, x="edit", y="accuracy", by="seed"), Table("Edits", table, caption)]
    summary = {"lowest_kept": kept.min(), "highest_removed": removed.max()}
    return Section("Key frequencies alone, and removed", finding, views, summary=summary, tables={"ablations": table})


def _progress(task: Modular, cycle: Cycle, run: Run, keys: Sequence[int]) -> Section:
    rows = []
    spectra = []
    for step in run.steps:
        weights = fourier.weights_of(run.at(step))
        logits = fourier.logit_table(task, weights)
        measured = {
            "train": fourier.score(task, logits, "train"),
            "test": fourier.score(task, logits, "test"),
            "restricted": fourier.score(task, cycle.filtered_logits(logits, keys, "restricted"), "test"),
            "excluded": fourier.score(task, cycle.filtered_logits(logits, keys, "excluded"), "train"),
        }
        for name, (loss, accuracy) in measured.items():
            rows.append({"step": step, "measure": name, "loss": loss, "accuracy": accuracy.mean.item()})
        spectra.append(cycle.spectrum(weights.tensors["embed.W_E"]))
    table = pd.DataFrame(rows)
    loss = table.pivot(index="step", columns="measure", values="loss")
    finding = (
        f"For seed {run.spec.seed}, excluded loss is lowest at step {loss.excluded.idxmin()} "
        f"({number(loss.excluded.min(), 3)}) and ends at {number(loss.excluded.iloc[-1], 3)}. Restricted loss ends at "
        f"{number(loss.restricted.iloc[-1], 3)}, and test loss at {number(loss.test.iloc[-1], 3)}."
    )
    caption = (
        "Restricted: test data, with only the final key frequencies in the logits. Excluded: training data, without "
        "them, so it is low only if something else fits them. The filter averages over the whole table, training "
        "examples too, so a low restricted loss does not by itself show generalisation."
    )
    views = [
        figures.lines("Loss", table, x="step", y="loss", by="measure", log_y=True, caption=caption),
        figures.heatmap(
            "Spectrum of the embedding",
            torch.stack(spectra, 1),
            x=run.steps,
            y=cycle.frequencies,
            x_title="step",
            y_title="frequency",
            value_title="share of variance",
            signed=False,
        ),
    ]
    return Section("Restricted and excluded loss", finding, views, tables={"progress": table})

"""One sentence learnt by heart, with and without a loss on its first three characters."""

from collections.abc import Mapping
from typing import cast

import pandas as pd

from analyses.studies.common import span, training_curves
from analyses.studies.lab import Lab
from analyses.studies.routes import logits_of
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table, View
from interp.report.words import counted, listed, number
from tasks.memorize import MASKED, Memorize
from tasks.training.evaluation import generate
from tasks.training.runs import Run

FORMS = {"plain": False, "masked": True}
Runs = Mapping[tuple[str, int], Run]
"""By form and seed."""


def study(lab: Lab) -> list[Section]:
    lab.reserve("masked")
    runs = {(form, seed): lab.train("memorize", seed, masked=FORMS[form]) for form in FORMS for seed in lab.seeds}
    sentence = cast(Memorize, runs["plain", lab.seeds[0]].task).sentence
    return [_training(runs), _generation(lab, runs, sentence), _characters(runs, sentence)]


def _training(runs: Runs) -> Section:
    rows = [(form, seed, run.step, run.history.train_loss.iloc[-1]) for (form, seed), run in runs.items()]
    table = pd.DataFrame(rows, columns=["form", "seed", "steps", "loss"])
    by_form = table.groupby("form", sort=False).loss
    losses = listed(f"{span(own, '{:.1e}'.format)} in the {form} form" for form, own in by_form)
    finding = f"Over {counted(table.seed.nunique(), 'seed')}, the final loss per character is {losses}."
    views = [
        *training_curves({f"{form}, seed {seed}": run for (form, seed), run in runs.items()}),
        Table("Final loss", table, "Over the scored characters and the end token."),
    ]
    warnings = next(iter(runs.values())).task.warnings()
    return Section("Training", finding, views, warnings, {"highest_loss": table.loss.max()}, {"loss": table})


def _generation(lab: Lab, runs: Runs, sentence: str) -> Section:
    given = sorted({*range(MASKED + 1), len(sentence) // 4, len(sentence) // 2, len(sentence) - 1})
    prompts = [sentence[:count] for count in given]
    table = pd.DataFrame(
        {"form": form, "seed": seed, "prompt": prompt, "answer": sentence[len(prompt) :], "output": output}
        for (form, seed), run in runs.items()
        for prompt, output in zip(prompts, generate(run, prompts, device=lab.device), strict=True)
    )
    table["right"] = table.output == table.answer
    sentences = []
    for form, rows in table.groupby("form", sort=False):
        short = rows.prompt.str.len() < MASKED
        sentences.append(
            f"The {form} form finishes the sentence from {rows.right[short].sum()} of {short.sum()} prompts of under "
            f"{MASKED} characters, the empty one among them, and from {rows.right[~short].sum()} of "
            f"{(~short).sum()} longer ones."
        )
    errors = table[~table.right].drop(columns="right")
    views = [
        Table("Sample predictions", table[table.seed == lab.seeds[0]], "Greedy generation, until the end token."),
        Table("Errors", errors, f"{len(errors)} of {len(table)} answers, over all seeds, are wrong."),
    ]
    return Section("Generation", " ".join(sentences), views, tables={"generated": table, "errors": errors})


def _characters(runs: Runs, sentence: str) -> Section:
    """Both forms are scored on the whole sentence, so that the characters which one never learnt stand out."""
    whole = Memorize(sentence).data("train")
    tables = []
    for (form, seed), run in runs.items():
        losses = -logits_of(run, whole)[0].double().log_softmax(1).gather(1, whole.answers.T)[:, 0]
        columns = {"place": range(len(losses)), "character": whole.labels(whole.answers[0]), "loss": losses.numpy()}
        tables.append(pd.DataFrame({"form": form, "seed": seed, **columns}))
    table = pd.concat(tables)
    means = table.groupby(["form", table.place < MASKED]).loss.mean()
    finding = f"Mean loss on the first {MASKED} characters, and on the rest, is " + "; ".join(
        f"{number(means[form, True], 2)} and {number(means[form, False], 2)} in the {form} form" for form in FORMS
    )
    curves = table.groupby(["form", "place"], sort=False).loss.agg(loss="mean", low="min", high="max").reset_index()
    caption = "Each character is predicted from the true ones before it. The band spans the seeds."
    views: list[View] = [
        figures.lines("Loss of each character", curves, x="place", y="loss", by="form", log_y=True, caption=caption)
    ]
    return Section("What the mask leaves out", finding + ".", views, tables={"characters": table})

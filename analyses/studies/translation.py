"""German to English with three kinds of cross-attention; then the `dot` model's beams, alignments and heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from analyses.ablate import ablate_heads, prune_heads
from analyses.attention import attention_patterns
from analyses.common.ablation import Ablation
from analyses.common.evaluator import Evaluator
from analyses.studies.alignment import alignments
from analyses.studies.claims import Claim, Support, claims_section
from analyses.studies.common import behaviour, training_curves
from analyses.studies.lab import Lab
from analyses.studies.phrases import would_settle
from analyses.studies.samples import from_totals
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.models.sites import Component, components, parse
from interp.report import figures
from interp.report.scores import as_section
from interp.report.section import Section
from interp.report.views import Table
from interp.report.words import counted, listed, number, with_interval
from interp.results import verdicts
from interp.results.arrays import without_places
from interp.results.effects import Effects, Term
from tasks.bleu import bleu_parts, perplexity
from tasks.training.evaluation import Evaluation, evaluate, outputs
from tasks.training.runs import Run
from tasks.translation import Translation

KINDS = ("dummy", "mean", "dot")
BEAM = 5
BEAMS = (1, 5, 10, 20, 50)
_SHARP = Claim(
    "a cross-attention head picks out one source word for each word written",
    "How much more attention a source word gets for one written word than on average, in the sharpest head",
    0.3,
    "Make cross-attention uniform: the share of greedy BLEU lost",
    0.2,
)
QUICK = {"steps": "120", "batch_size": "64", "warmup": "20", "eval_every": "60", "checkpoint_every": "0"}

Evaluations = Mapping[tuple[str, int], Evaluation]


@dataclass(frozen=True, eq=False)
class _Test:
    """One model on the test sentences, to be judged under edits."""

    evaluator: Evaluator
    task: Translation
    references: list[str]

    @classmethod
    def of(cls, run: Run, examples: int, lab: Lab) -> "_Test":
        task = cast(Translation, run.task)
        evaluator = Evaluator.of(run.model.to(lab.device), task.data("test", examples), None, "engine", 0)
        return cls(evaluator, task, [target for _, target in task.sentences("test", examples)[0]])

    def translations(self, edits: Sequence[BoundEdit], beam: int) -> list[str]:
        return outputs(self.evaluator.backend, self.task, self.evaluator.batch, beam, edits)

    def bleu(self, edits: Sequence[BoundEdit], beam: int) -> np.ndarray:
        """Each sentence's part in it."""
        return bleu_parts(self.translations(edits, beam), self.references)

    def perplexity(self, edits: Sequence[BoundEdit]) -> float:
        return perplexity(self.evaluator.backend, self.evaluator.batch, edits)


def study(lab: Lab) -> list[Section]:
    lab.reserve("attention", "beam")
    training_lab = lab
    if lab.quick:
        training_lab = replace(lab, quick=False, settings=QUICK | dict(lab.settings))
    train = partial(training_lab.train, "translation")
    runs = {(kind, seed): train(seed, attention=kind) for seed in lab.seeds for kind in KINDS}
    examples = lab.examples(10_000)
    first = lab.seeds[0]
    judged = {key: evaluate(run, examples=examples, beam=BEAM, device=lab.device) for key, run in runs.items()}
    dot = runs["dot", first]
    test = _Test.of(dot, examples, lab)
    return [
        _kinds(runs, judged, first),
        claims_section([runs["dot", seed] for seed in lab.seeds], lambda run: _evidence(run, lab)),
        _beams(test, dot),
        alignments(dot),
        *_heads(dot, test, lab),
        _imposed_mean(test, judged, first),
    ]


def _evidence(run: Run, lab: Lab) -> Support:
    """A head that rests on one place whatever is written, such as the full stop, picks nothing out, and counts less."""
    test = _Test.of(run, lab.examples(200), lab)
    config = test.evaluator.config
    batch = test.evaluator.batch
    heads = [str(head) for head in components(config, "z") if head.site.stack == "cross"]
    sharpness = []
    for pattern in attention_patterns(run.model, batch, heads=heads).values():
        written = pattern.sum(2) > 0
        usual = pattern.sum(1, keepdim=True) / written.sum(1)[:, None, None]
        sharpness.append(((pattern - usual).amax(2) * written).sum(1).cpu().numpy())
    whole = test.bleu([], beam=1)
    lost = whole - test.bleu(mean_pooling(components(config, "q")), beam=1)
    share_lost = replace(Effects.of(lost), terms=[Term(lost[None], whole)])
    return {_SHARP: (from_totals(sharpness, written.sum(1).cpu()), share_lost)}


def kinds_compared(scores: Effects) -> str:
    """Each kind against the one before it in `KINDS`, paired by seed."""
    if len(scores.numbers) == 1:
        return "One seed is too few to rank them."
    later = scores.take(np.arange(1, len(KINDS)))
    steps = later.less(scores.take(np.arange(len(KINDS) - 1)))
    shown = verdicts.judge(steps)
    relations = np.select([shown.above(), shown.below()], ["beats", "loses to"], "is not clearly different from")
    clauses = [f"{kind} {relation} {other}" for kind, relation, other in zip(KINDS[1:], relations, KINDS, strict=False)]
    return f"Over seeds, {listed(clauses)}{would_settle(verdicts.examples_needed(steps), 'seeds')}."


def beams_compared(scores: Effects) -> str:
    """Each beam against the first row, greedy decoding, paired by sentence."""
    gains = scores.take(np.arange(1, len(scores.rows))).less(scores.take([0]))
    shown = verdicts.judge(gains)
    groups = {"better": shown.above(), "worse": shown.below(), "not clearly different": ~shown.apart_from()}
    clauses = [f"{name} with {listed(gains.rows.component[rows])}" for name, rows in groups.items() if rows.any()]
    advice = would_settle(verdicts.examples_needed(gains), "sentences")
    return f"Beside greedy decoding, BLEU is {'; '.join(clauses)}{advice}."


def _kinds(runs: Mapping[tuple[str, int], Run], judged: Evaluations, first: int) -> Section:
    each = pd.DataFrame(
        {"attention": kind, "seed": seed, "BLEU": result.bleu, "perplexity": result.perplexity}
        for (kind, seed), result in judged.items()
    )
    table = each.groupby("attention", sort=False)[["BLEU", "perplexity"]].agg(["mean", "var"])
    table.columns = [f"{measure} {'variance' if part == 'var' else part}" for measure, part in table.columns]
    means = listed(
        f"{number(row['BLEU mean'], 3)} with {kind} attention (perplexity {number(row['perplexity mean'], 3)})"
        for kind, row in table.iterrows()
    )
    dot = judged["dot", first]
    scope = f"{counted(each.seed.nunique(), 'seed')} of {runs['dot', first].step:,} steps"
    by_seed = Effects.of(each.pivot(index="attention", columns="seed", values="BLEU").loc[list(KINDS)], KINDS)
    finding = f"Over {scope}, with a beam of {BEAM}, mean test BLEU is {means}. {kinds_compared(by_seed)}"
    spread = each.groupby("attention", sort=False).BLEU.agg(BLEU="mean", low="min", high="max").reset_index()
    about = (
        f"On {dot.examples:,} test sentences. dummy gives the decoder no context, mean a uniform one, and dot a scaled "
        "dot product; in all three it starts from a pooled summary of the source. Variances are over seeds."
    )
    views = [
        Table("BLEU and perplexity", table.reset_index(), about),
        figures.bars("BLEU", spread, x="attention", y="BLEU", caption="The mean, with the lowest and highest seed."),
        training_curves({kind: runs[kind, first] for kind in KINDS})[0],
        Table("Each run", each),
        behaviour(runs["dot", first], dot)[0],
        Table("The worst translations", dot.errors.head(15), f"By sentence BLEU, of dot with seed {first}."),
    ]
    tables = {"kinds": table.reset_index(), "runs": each}
    return Section("Three kinds of attention", finding, views, dot.warnings, {"examples": dot.examples}, tables)


def _beams(test: _Test, run: Run) -> Section:
    made = [test.translations([], beam) for beam in BEAMS]
    found = Effects.of([bleu_parts(texts, test.references) for texts in made], BEAMS)
    words = [np.mean([len(text.split()) for text in texts]) for texts in made]
    table = pd.DataFrame({"beam": BEAMS, "BLEU": found.mean, "words a sentence": words})
    scores = listed(f"{number(row.BLEU)} with {row.beam}" for row in table[1:].itertuples())
    finding = (
        f"For dot with seed {run.spec.seed}, the model of the later sections too, greedy decoding gives a BLEU "
        f"of {number(table.BLEU[0])}; beams give {scores}. {beams_compared(found)}"
    )
    caption = "The best hypothesis is that with the highest mean log-probability a token."
    views = [figures.lines("BLEU by beam", table, x="beam", y="BLEU", log_x=True), Table("Beams", table, caption)]
    return Section("Beam size", finding, views, tables={"beams": table})


def _heads(run: Run, test: _Test, lab: Lab) -> list[Section]:
    """BLEU belongs to a corpus, so heads are ranked by log-probability and BLEU is measured at a few points."""
    data = run.task.data("test", lab.examples(300))
    validation = run.task.data("validation", lab.examples(100))
    ablation = ablate_heads(run.model, data)
    pruning = prune_heads(run.model, data, validation=validation)
    config = test.evaluator.config
    table = without_places(pruning.to_frame())
    order = [head for step in table.component for head in parse(step, config)]
    means = Ablation.prepare(test.evaluator, order, "mean", reference=validation)
    counts = sorted({round(share * len(order)) for share in (0, 0.125, 0.25, 0.375, 0.5, 0.75)})
    removals = {count: means.of(order[:count]) for count in counts}
    costs = pd.DataFrame(
        {"heads removed": count, "BLEU": test.bleu(edits, beam=1).mean(), "perplexity": test.perplexity(edits)}
        for count, edits in removals.items()
    )
    steps = listed(f"{number(row['BLEU'], 3)} without {row['heads removed']:.0f}" for _, row in costs[1:].iterrows())
    finding = f"Greedy BLEU is {number(costs.BLEU[0], 3)} with all {len(order)} heads, and {steps}."
    views = [figures.lines("The cost of pruning in BLEU", costs, x="heads removed", y="BLEU"), *pruning.views]
    return [
        as_section(ablation, title="Head ablation", tables={"ablation": without_places(ablation.to_frame())}),
        Section("Joint pruning", finding, views, tables={"pruning": table, "pruning-bleu": costs}),
    ]


def mean_pooling(queries: list[Component]) -> list[BoundEdit]:
    """With a query of zero, every key scores the same."""
    return [BoundEdit(tuple(query for query in queries if query.site.stack == "cross"), Zero())]


def _imposed_mean(test: _Test, judged: Evaluations, seed: int) -> Section:
    edits = mean_pooling(components(test.evaluator.config, "q"))
    edited = test.bleu(edits, BEAM)
    drop = Effects.of(test.bleu([], BEAM) - edited).table.iloc[0]
    imposed = {"BLEU": edited.mean(), "perplexity": test.perplexity(edits)}
    dot, mean = ({"BLEU": judged[k, seed].bleu, "perplexity": judged[k, seed].perplexity} for k in ("dot", "mean"))
    rows: dict[str, Mapping[str, float | None]] = {
        "dot": dot,
        "dot, with mean-pooling imposed": imposed,
        "trained with mean-pooling": mean,
    }
    table = pd.DataFrame([{"model": name, **row} for name, row in rows.items()])
    before, after, trained = (number(value, 3) for value in table.BLEU)
    finding = (
        f"Making the trained dot model's cross-attention uniform takes its BLEU from {before} to {after}, a drop of "
        f"{with_interval(drop.effect, drop.low, drop.high)}. A model trained that way scores {trained}."
    )
    caption = f"Of seed {seed}. An edit shows what a model relies on, not what the task requires."
    views = [figures.bars("BLEU", table, x="model", y="BLEU"), Table("Imposed and trained", table, caption)]
    return Section("Mean-pooling imposed", finding, views, tables={"mean-pooling": table})

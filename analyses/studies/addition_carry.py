"""The carry as a direction: where a probe first reads it, and where swapping it changes the digit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from analyses.probe import probe
from analyses.studies.claims import Claim, Support
from analyses.studies.common import span, untrained
from analyses.studies.lab import Lab
from interp.data.batch import Batch
from interp.measure.das import learn_subspaces
from interp.measure.interchange import Pairs, random_basis
from interp.measure.metrics import ACCURACY, LOGPROB
from interp.measure.places import Place
from interp.measure.sweep import sweep
from interp.models.sites import parse
from interp.report import figures
from interp.report.section import Section
from interp.report.views import Table, View
from interp.report.words import counted, listed, percent
from interp.results import verdicts
from interp.results.effects import Effects
from tasks.addition import carries, column_sums
from tasks.task import Rows, Split
from tasks.training.runs import Run, backend_for

DIGITS = ("thousands", "hundreds", "tens")
"""The digits that take a carry. Digit `n` takes that of column `n`, counting columns from the hundreds."""
READ = 0.95
"""The accuracy from which a probe counts as reading the carry."""
ALL = "all"
CASCADE = "by a cascade"
DIRECT = "no cascade"
_ENCODER = ("enc.L0.resid_post", "enc.L1.resid_post")
_DECODER = ("cross.L0.attn", "dec.L0.resid_post", "cross.L1.attn", "dec.L1.resid_post")
_STEPS = 300


@dataclass(frozen=True, eq=False)
class _Carry:
    """The carry into one digit, in one model."""

    probes: pd.DataFrame
    swaps: pd.DataFrame
    """`chosen` is true at the place that did best on validation pairs. The rest is of that place."""
    read: Effects
    read_untrained: Effects
    swapped: Effects
    """Less the same for a random direction."""

    @classmethod
    def of(cls, lab: Lab, run: Run, digit: int) -> "_Carry":
        batch = _probed_sums(lab, run, digit)
        trained, read = _probes(run, batch, digit)
        control, read_untrained = _probes(untrained(run), batch, digit)
        probes = trained.assign(untrained=control.accuracy)
        probes["read"] = [_is_read(read[place], read_untrained[place]) for place in probes.place]
        swaps, swapped = _swaps(lab, run, digit)
        place = swaps.place[swaps.chosen].iloc[0]
        for table in (probes, swaps):
            table.insert(0, "seed", run.spec.seed)
            table.insert(1, "digit", DIGITS[digit])
        return cls(probes, swaps, read[place], read_untrained[place], swapped)


@dataclass(frozen=True, eq=False)
class Carries:
    found: Mapping[tuple[int, str], _Carry]
    """By seed and digit."""

    @classmethod
    def of(cls, lab: Lab, runs: Sequence[Run]) -> "Carries":
        return cls({(run.spec.seed, name): _Carry.of(lab, run, n) for run in runs for n, name in enumerate(DIGITS)})

    @property
    def probes(self) -> pd.DataFrame:
        return pd.concat([carry.probes for carry in self.found.values()], ignore_index=True)

    @property
    def swaps(self) -> pd.DataFrame:
        return pd.concat([carry.swaps for carry in self.found.values()], ignore_index=True)

    def evidence(self, run: Run) -> Support:
        support: Support = {}
        for name in DIGITS:
            carry = self.found[run.spec.seed, name]
            claim = Claim(
                f"one direction holds the carry into the {name}",
                "The accuracy of a probe, at the place where swapping works best on validation pairs",
                READ,
                "Swap a learnt direction: the share of digits that follow the new carry, less that for a random one",
                0.8,
            )
            support[claim] = carry.read if run.step else carry.read_untrained, carry.swapped
        return support


def at_digit(run: Run, inputs: Rows, digit: int) -> Batch:
    """Scored on one digit of the answer, with those before it given."""
    batch = run.task.batch(inputs)
    prompts = torch.cat([batch.prompts, batch.answers[:, :digit]], 1)
    return replace(batch, prompts=prompts, answers=batch.answers[:, [digit]])


def carry_pairs(run: Run, split: Split, digit: int, count: int) -> tuple[Pairs, np.ndarray]:
    """Unrelated sums with opposite carries into a digit; and whether either carry is decided by a cascade.

    A base's answer is its digit under the source's carry. Bases whose own column sums to 9 are left out, since the new
    carry would also change the digits that the decoder has been given.
    """
    inputs = run.task.data(split, 4 * count).inputs.numpy()
    base, source = np.array_split(inputs[: len(inputs) // 2 * 2], 2)
    own = np.pad(column_sums(base), [(0, 0), (1, 0)])[:, digit]
    carry = carries(source)[:, digit]
    rows = np.flatnonzero((carry != carries(base)[:, digit]) & (own != 9))[:count]
    answers = torch.from_numpy((own + carry)[rows, None] % 10)
    cascade = (column_sums(base)[rows, digit] == 9) | (column_sums(source)[rows, digit] == 9)
    pairs = Pairs(replace(at_digit(run, base[rows], digit), answers=answers), at_digit(run, source[rows], digit))
    return pairs, cascade & (digit < 2)


def _probed_sums(lab: Lab, run: Run, digit: int) -> Batch:
    """Half of the sums have 9 in the column that carries, so that a probe cannot get by on that column alone."""
    inputs = run.task.data("test", lab.examples(600) * 6).inputs.numpy()
    nines = (column_sums(inputs)[:, digit] == 9) & (digit < 2)
    inputs = np.concatenate([inputs[nines][: lab.examples(600) // 2], inputs[~nines]])[: lab.examples(600)]
    return at_digit(run, inputs, digit).with_columns(carried=carries(inputs)[:, digit])


def _probes(run: Run, batch: Batch, digit: int) -> tuple[pd.DataFrame, dict[str, Effects]]:
    """A row for each place, and its accuracy by example."""
    tables = []
    accuracies: dict[str, Effects] = {}
    for places, position in ((_ENCODER, digit), (_DECODER, -1)):
        scores = probe(run.model, batch, "carried", components=places, positions=position)
        tables.append(scores.to_frame()[["component", "effect", "low", "high", "shuffled"]])
        accuracies |= {place: scores.effects.take([row]) for row, place in enumerate(scores.effects.rows.component)}
    table = pd.concat(tables, ignore_index=True)
    return table.rename(columns={"component": "place", "effect": "accuracy"}), accuracies


def _is_read(trained: Effects, control: Effects) -> bool:
    looked_at = len(DIGITS) * (len(_ENCODER) + len(_DECODER))
    read = verdicts.judge(trained, looked_at).above(READ) & verdicts.judge(control, looked_at).below(READ)
    return bool(read.item())


def _swaps(lab: Lab, run: Run, digit: int) -> tuple[pd.DataFrame, Effects]:
    """Also, at the chosen place, how much better the learnt direction does than a random one."""
    count = lab.examples(1000)
    training, _ = carry_pairs(run, "train", digit, count)
    validation, _ = carry_pairs(run, "validation", digit, count)
    test, cascade = carry_pairs(run, "test", digit, count)
    config = run.spec.config
    backend = backend_for(run, test.base, torch.device("cpu"))
    places = [Place(parse(name, config)[0], -1) for name in _DECODER]
    bases = learn_subspaces(backend, training, places, LOGPROB, rank=1, steps=lab.examples(_STEPS), seed=0)
    tried = [validation.swap(place, basis) for place, basis in zip(places, bases, strict=True)]
    best = int(sweep(backend, validation.base, tried, [ACCURACY]).edited[0].mean(1).argmax())
    groups = {ALL: np.ones_like(cascade)}
    if cascade.any():
        groups |= {CASCADE: cascade, DIRECT: ~cascade}
    rows = []
    gains = []
    for number, (place, basis) in enumerate(zip(places, bases, strict=True)):
        trials = [test.swap(place, basis), test.swap(place, random_basis(1, config.d_model, 1)), test.whole_swap(place)]
        hits = Effects.of(sweep(backend, test.base, trials, [ACCURACY]).edited[0], of_share=True)
        gains.append(hits.take([0]).less(hits.take([1])))
        for name, chosen in groups.items():
            shares = hits.among(chosen).table
            learnt = shares.loc[0, ["effect", "low", "high"]]
            rows.append((str(place.component), number == best, name, int(chosen.sum()), *learnt, *shares.effect[1:]))
    columns = ["place", "chosen", "pairs", "examples", "swapped", "low", "high", "random", "whole"]
    return pd.DataFrame(rows, columns=columns), gains[best]


def carry_section(found: Carries) -> Section:
    sentences = [_sentence(found, digit) for digit in reversed(DIGITS)]
    read = (
        f"Cross-validated, at the token that gives the digit, or in the encoder at the first number's digit in the "
        f"column that carries. A carry counts as read if accuracy is shown to be over {READ:.0%}, and under that "
        "before training. For the hundreds and thousands, half of the sums have 9 in that column, so that its carry "
        "depends on the columns to its right."
    )
    swapped = (
        "The direction is learnt on training pairs, and its place chosen on validation pairs. The two sums of a pair "
        "are unrelated, so a swap that also moved the column's own digits would mostly give a wrong digit; “whole” "
        "swaps the whole activation. Sums whose own column adds to 9 are left out."
    )
    views: list[View] = [
        _by_place("Where the carry can be read", found.probes, "accuracy"),
        _by_place("Where swapping it sets the digit", found.swaps[found.swaps.pairs == ALL], "swapped"),
        Table("Probes", found.probes, read),
        Table("Swaps", found.swaps, swapped),
    ]
    tables = {"carry-probes": found.probes, "carry-swaps": found.swaps}
    return Section("The carry as a direction", " ".join(sentences), views, tables=tables)


def _sentence(found: Carries, digit: str) -> str:
    probes = found.probes[found.probes.digit == digit]
    swaps = found.swaps[found.swaps.chosen & (found.swaps.digit == digit)]
    first = probes[probes.read].drop_duplicates("seed")
    every = swaps[swaps.pairs == ALL]
    cascades = swaps[swaps.pairs == CASCADE]
    read = "is not clearly read anywhere"
    if len(first):
        read = f"is first clearly read at {_places(first, probes)}"
    through = ""
    if len(cascades):
        through = f", and {span(cascades.swapped, percent)} where a cascade decides it"
    return (
        f"The carry into the {digit} {read}. Swapping one direction at {_places(every, probes)} sets the digit in "
        f"{span(every.swapped, percent)} of test pairs{through}; a random one, in {span(every.random, percent)}."
    )


def _places(rows: pd.DataFrame, every: pd.DataFrame) -> str:
    tally = rows.place.value_counts()
    if tally.iloc[0] == every.seed.nunique():
        return str(tally.index[0])
    return listed(f"{place} ({counted(count, 'seed')})" for place, count in tally.items())


def _by_place(title: str, table: pd.DataFrame, column: str) -> View:
    shares = table.groupby(["digit", "place"], sort=False)[column].agg(share="mean", low="min", high="max")
    caption = "The mean over seeds, with the lowest and the highest."
    return figures.bars(title, shares.reset_index(), x="place", y="share", by="digit", caption=caption)

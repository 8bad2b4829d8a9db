"""How often an interval covers the truth on real effects, which are skewed: `python -m benchmarks.coverage`.

The effects on many examples stand for the population. Samples are drawn from them with replacement.
"""

import numpy as np

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.results import verdicts
from interp.results.effects import Effects, Term

POPULATION = 200
SAMPLES = 1000
COUNTS = (2, 4, 8, 32, 200)


def sample(population: Effects, count: int, rng: np.random.Generator) -> Effects:
    (term,) = population.terms
    picked = rng.integers(POPULATION, size=count)
    gaps = None if term.gaps is None else term.gaps[picked]
    return Effects(population.rows, [Term(term.values[:, picked], gaps)], population.examples, np.arange(count))


def rates(population: Effects, count: int) -> tuple[float, float, float]:
    """The coverage over all heads and of the worst, and the share of samples in which some head gets the wrong sign."""
    rng = np.random.default_rng(count)
    truth = population.mean
    covered = []
    wrong = []
    for _ in range(SAMPLES):
        effects = sample(population, count, rng)
        low, high = effects.bounds()
        covered.append((low <= truth) & (truth <= high))
        shown = verdicts.judge(effects)
        wrong.append(((shown.above() & (truth < 0)) | (shown.below() & (truth > 0))).any())
    by_head = np.mean(covered, 0)
    return float(by_head.mean()), float(by_head.min()), float(np.mean(wrong))


def main() -> None:
    gpt2 = hw.load_pretrained("gpt2")
    data = hw.load_dataset("ioi", gpt2, examples=POPULATION)
    print_heading("Effects", "Examples", "Covered", "The worst head", "A wrong sign for any head")
    for name, scores in (("Mean ablation", hw.ablate_heads(gpt2, data)), ("Patching", hw.patch(gpt2, data))):
        for count in COUNTS:
            print(table_line(name, count, *(f"{rate:.1%}" for rate in rates(scores.effects, count))), flush=True)


if __name__ == "__main__":
    main()

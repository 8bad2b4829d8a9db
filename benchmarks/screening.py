"""Whether a screen finds the five largest effects, which measuring everything gives: `python -m benchmarks.screening`.

It ends with an error if one is missed.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.flags import Parser
from interp.report.findings import row_name
from interp.results.rows import by_size, measured_rows

TOP = 5
SCREEN = 10
PYTHIA = "EleutherAI/pythia-70m"


def _pairs(template: str, *rows: str) -> pd.DataFrame:
    """Each row has the word of the clean prompt, that of the corrupt one, the answer and the wrong answer."""
    records = [
        (template.format(clean), template.format(corrupt), f" {answer}", f" {wrong}")
        for clean, corrupt, answer, wrong in map(str.split, rows)
    ]
    return pd.DataFrame(records, columns=["clean", "corrupt", "answer", "wrong"])


PROMPTS = {
    "ioi": pd.read_csv(Path(__file__).parent.parent / "examples" / "ioi-8.csv")[:4],
    "plurals": _pairs("The {}", "cats cat were was", "pilot pilots has have", "boys boy do does", "key keys is are"),
    "languages": _pairs(
        "People in {} speak",
        "Russia France Russian French",
        "Italy Japan Italian Japanese",
        "China Spain Chinese Spanish",
    ),
    "days": _pairs(
        "After {} comes", "Monday Friday Tuesday Saturday", "March July April August", "two six three seven"
    ),
}


@dataclass(frozen=True)
class Case:
    model: str
    prompts: str
    edit: str
    """A direction of patching, or a method of ablation."""
    options: dict[str, Any] = field(default_factory=dict)
    layer: int | None = None
    """Whose neurons are edited, if any."""

    @property
    def description(self) -> str:
        options = [f"`{name}={value}`" for name, value in self.options.items()]
        if "site" in self.options:
            return ", ".join(options)
        return ", ".join(["heads" if self.layer is None else f"neurons of layer {self.layer}", *options])

    def run(self, screen: int | None) -> hw.Scores:
        model = _loaded(self.model)
        data = hw.read_prompts(PROMPTS[self.prompts], model)
        options: dict[str, Any] = self.options | {"screen": screen}
        if self.layer is not None:
            each = [f"L{self.layer}N{neuron}" for neuron in range(model.cfg.d_mlp)]
            options["components"] = each if screen is None else f"L{self.layer}.neurons"
        if self.edit in ("denoise", "noise"):
            options["direction"] = self.edit
            return hw.patch(model, data, **options)
        options["method"] = self.edit
        return hw.ablate(model, data, **options)


CASES = [
    Case("gpt2", "ioi", "denoise"),
    Case("gpt2", "ioi", "denoise", {"to": "L9H9.q"}),
    Case("gpt2", "days", "noise", {"by_position": True}),
    Case("gpt2", "plurals", "denoise", {"site": "mlp_out", "by_position": True}),
    Case("gpt2", "languages", "mean"),
    Case("gpt2", "days", "zero"),
    Case("gpt2", "plurals", "zero", {"metric": "logprob"}),
    Case("gpt2", "plurals", "denoise", layer=8),
    Case("distilgpt2", "ioi", "zero"),
    Case("distilgpt2", "languages", "zero", {"metric": "kl"}),
    Case("distilgpt2", "days", "mean", {"metric": "logprob"}),
    Case("distilgpt2", "plurals", "resample"),
    Case("distilgpt2", "languages", "noise", {"site": "v", "by_position": True}),
    Case("distilgpt2", "plurals", "denoise", layer=0),
    Case(PYTHIA, "languages", "zero"),
    Case(PYTHIA, "days", "denoise", {"by_position": True}),
    Case(PYTHIA, "plurals", "noise", layer=0),
    Case(PYTHIA, "days", "mean", layer=1),
    Case(PYTHIA, "languages", "zero", layer=2),
    Case(PYTHIA, "plurals", "zero", {"metric": "kl"}, layer=3),
]


@lru_cache(maxsize=1)
def _loaded(name: str) -> Any:
    return hw.load_pretrained(name)


def _names(table: pd.DataFrame) -> list[str]:
    return [row_name(row) for _, row in table.iterrows()]


def report(cases: Sequence[Case]) -> int:
    """Gives the number of cases with a miss."""
    print_heading("Model", "Prompts", "Edit", "Of", "Candidates", "Measured", "Found", "By one gradient")
    misses = 0
    for case in cases:
        true = {*_names(by_size(case.run(None).to_frame()).head(TOP))}
        screened = case.run(SCREEN)
        estimates = screened.tables["estimates"]
        found = len(true & {*_names(measured_rows(screened.to_frame()))})
        by_gradient = len(true & {*_names(by_size(estimates, "estimate").head(SCREEN))})
        setting = case.model.rpartition("/")[2], case.prompts, case.edit, case.description
        counts = len(estimates), estimates.measured.notna().sum(), found, by_gradient
        print(table_line(*setting, *(f"{count:,}" for count in counts)), flush=True)
        if found < TOP:
            misses += 1
    return misses


def main(argv: Sequence[str] | None = None) -> int:
    Parser(prog="python -m benchmarks.screening", description="Check that a screen misses nothing.").parse_args(argv)
    if misses := report(CASES):
        print(f"The screen missed one of the true top {TOP} in {misses} of {len(CASES)} cases.", file=sys.stderr)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())

"""What a study is given, and how its result is written."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from analyses.studies import STUDIES
from analyses.studies.outputs import study_files
from interp.errors import InputError, whole_number
from interp.report.about import describe_setting
from interp.report.output import write_output
from interp.report.report import Report
from interp.report.section import Section
from interp.results.folders import check_folder
from tasks.registry import configure, parse_settings
from tasks.training.loop import train_once
from tasks.training.runs import Run

QUICK_RECIPE = {"steps": 12, "pool": 512, "batch_size": 32, "eval_every": 6, "checkpoint_every": 6, "warmup": 2}
_SEEDS = 3
_QUICK_SEEDS = 2


@dataclass(frozen=True)
class Lab:
    out: Path
    seeds: Sequence[int] = (0, 1, 2)
    quick: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)
    """The user's `--set`, which wins over a study's own."""
    device: str = "cpu"
    workers: int | None = None
    trained: list[Run] = field(default_factory=list, repr=False)

    def train(self, task: str, seed: int | None = None, **settings: Any) -> Run:
        """Runs are kept in the user's cache, so an interrupted study goes on where it stopped."""
        chosen = settings | (QUICK_RECIPE if self.quick else {}) | dict(self.settings)
        configure(task, chosen)
        run = train_once(task, seed=self.seeds[0] if seed is None else seed, device=self.device, **chosen)
        self.trained.append(run)
        return run

    def reserve(self, *keys: str) -> None:
        """Refuse `--set` for what the study itself varies: its runs would all be alike, under different names."""
        if taken := [key for key in keys if key in self.settings]:
            raise InputError(f"this study varies {taken[0]} itself, so it cannot be set")

    def examples(self, count: int) -> int:
        return min(count, 48) if self.quick else count


def _refuse_unused_flags(options: Namespace) -> None:
    if options.workers is not None and options.study != "modular":
        raise InputError("--workers has no effect: only the modular study is a sweep; leave it out")
    if options.study != "attention-constructions":
        return
    given = {"--set": options.set, "--seeds": options.seeds, "--device": options.device != "cpu"}
    for flag, value in given.items():
        if value:
            raise InputError(f"{flag} has no effect: this study trains nothing; leave it out")


def _quick_warning(options: Namespace, lab: Lab) -> str:
    if "steps" in lab.settings or options.study == "attention-constructions":
        return "This is a quick run, on few examples."
    return "This is a quick run: its models are barely trained."


def run_study(options: Namespace, command: str) -> None:
    whole_number("--seed", options.seed, 0)
    count = whole_number("--seeds", _SEEDS if options.seeds is None else options.seeds, 1)
    _refuse_unused_flags(options)
    check_folder(options.out, study_files(options.study))
    if options.quick:
        if (options.seeds or 0) > _QUICK_SEEDS:
            print(f"Warning: --quick takes only {_QUICK_SEEDS} of the {count} seeds.", file=sys.stderr)
        count = min(count, _QUICK_SEEDS)
    seeds = range(options.seed, options.seed + count)
    lab = Lab(options.out, list(seeds), options.quick, parse_settings(options.set), options.device, options.workers)
    sections: list[Section] = import_module(f"analyses.studies.{options.study.replace('-', '_')}").study(lab)
    if lab.quick:
        sections[0] = replace(sections[0], warnings=[_quick_warning(options, lab), *sections[0].warnings])
    summary = {"study": options.study, "seeds": lab.seeds, "quick": lab.quick, "settings": lab.settings}
    summary |= {key: value for section in sections for key, value in section.summary.items() if key == "certified"}
    results = {section.title: {"finding": section.finding, **section.summary} for section in sections}
    tables = {name: table for section in sections for name, table in section.tables.items()}
    if lab.trained:
        run = lab.trained[0]
        about = describe_setting(None, run.spec.config, run.task.data("test", 1))
        sections[0] = replace(sections[0], summary={**sections[0].summary, "about": about})
    report = Report(f"{options.study}: {STUDIES[options.study]}", *sections, command=command)
    path = write_output(lab.out, report, summary | {"sections": results}, tables)
    print("\n".join([*(f"{section.title}: {section.finding}" for section in sections), f"Wrote {path}"]))

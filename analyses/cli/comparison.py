"""The folders and the page of one analysis of several models, or of one model's checkpoints or revisions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from analyses.compare.brief import Brief
from analyses.compare.result import FILES
from analyses.compare.view import over_training, side_by_side
from interp.report.left_out import attempt
from interp.report.section import Section
from interp.results.folders import REPORT, SUMMARY


def folder_names(models: Sequence[str]) -> list[str]:
    """A distinct sub-folder for each model, also where letter case does not count."""
    names: list[str] = []
    for model in models:
        base = re.sub(r"[^\w.=-]+", "-", Path(model).resolve().name).strip(".") or "model"
        taken = {name.lower() for name in [*names, REPORT, SUMMARY, *FILES]}
        name = base
        while name.lower() in taken:
            name = f"{base}-{len(names) + 1}" if name == base else name + "-"
        names.append(name)
    return names


def steps_of(revisions: Sequence[str]) -> Sequence[int | None]:
    """The training step in each name, as in `step1000` or `stage1-step500-tokens2B`, if all can be ordered so."""
    found = [re.fullmatch(r"(.*?)step[-_]?(\d+)(?![\w.])(.*)", name, re.IGNORECASE) for name in revisions]
    steps = [int(match[2]) for match in found if match]
    prefixes = {match[1] for match in found if match}
    one_run = len(prefixes) == 1 and len(set(steps)) == len(revisions)
    return steps if one_run else [None] * len(revisions)


def compared(briefs: Sequence[Brief], failures: Mapping[str, str]) -> Section:
    """The failures are its first warnings."""

    def compare() -> Section:
        return side_by_side(briefs, "model") if briefs[0].step is None else over_training(briefs)

    def instead(note: str) -> Section:
        return Section("Comparison", note, summary={"analysed": [brief.name for brief in briefs]})

    section = attempt("the comparison", compare, instead)
    failed = [f"{name} failed: {error}" for name, error in failures.items()]
    summary = {**section.summary, "failed": dict(failures) or None}
    return replace(section, warnings=[*failed, *section.warnings], summary=summary)

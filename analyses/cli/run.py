"""What all the analyses' commands do: open each model, analyse it, and write the output."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from analyses.cli.comparison import COMPARISON_FILES, Brief, across_models, across_steps, folder_names, steps_of
from analyses.cli.opened import OpenedModel, check_data, open_run
from analyses.cli.outputs import analysis_files, by_table
from analyses.cli.parser import parser_for
from analyses.cli.techniques import TECHNIQUES
from analyses.cli.unused_flags import unused_flags
from interp.content import content_hash
from interp.data.header import Naming
from interp.data.promptfile import Row
from interp.errors import InputError, exit_status
from interp.flags import command_line, passed_to
from interp.jobs import run_jobs
from interp.measure.journal import Journal, discard
from interp.progress import ProgressLines
from interp.report.left_out import attempt
from interp.report.output import output_files
from interp.report.report import Report
from interp.report.scores import main_table, stored_name, to_bytes
from interp.report.section import Section
from interp.results.folders import REPORT, Comparison, check_folder, save_output


@dataclass(frozen=True)
class _Job:
    technique: str
    given: Namespace
    command: str
    model: str
    out: Path
    step: int | None = None
    revision: str | None = None

    @property
    def inputs(self) -> list[Path]:
        """The files that the command may read."""
        return [Path(name) for key in ("data", "reference", "test") if (name := getattr(self.given, key, None))]

    @property
    def journal(self) -> Path:
        """Where it saves its progress. The name only keeps commands apart; what is reused, the journal decides."""
        asked = {key: value for key, value in vars(self.given).items() if key not in ("out", "workers", "scheduler")}
        name = content_hash(self.technique, sorted(asked.items()), self.model, self.step, self.revision)
        return self.given.out / ".progress" / name[:16]

    def check_folder(self) -> None:
        check_folder(self.out, analysis_files(self.technique, self.given), self.inputs)


def run(technique: str, argv: Sequence[str] | None, prog: str | None = None) -> int:
    parser = parser_for(technique, prog)
    given = parser.parse_args(argv)
    first = _Job(technique, given, command_line(parser.prog, argv), given.models[0], given.out)
    return exit_status(lambda: _run(first))


def _run(first: _Job) -> None:
    given = first.given
    revisions = list(dict.fromkeys(given.revision or ()))
    if len(revisions) > 1 and (given.checkpoints or len(given.models) > 1):
        raise InputError("several revisions take one model on the hub")
    first = replace(first, revision=revisions[0]) if revisions else first
    if given.checkpoints or len(given.models) > 1 or len(revisions) > 1:
        check_folder(given.out, COMPARISON_FILES, first.inputs)
    else:
        first.check_folder()
    names = dict.fromkeys([given.data or "test", getattr(given, "reference", None)])
    files = {name: check_data(name, given) for name in names if name}
    if given.checkpoints:
        if len(given.models) > 1 or (trained := open_run(first.model, given)) is None:
            raise InputError("--checkpoints takes one run folder or task")
        jobs = [replace(first, step=step, out=given.out / f"step-{step}") for step in trained.steps]
    elif len(revisions) > 1:
        places = zip(
            revisions, steps_of(revisions), folder_names([r.replace("/", "-") for r in revisions]), strict=True
        )
        jobs = [replace(first, revision=each, step=step, out=given.out / name) for each, step, name in places]
        jobs.sort(key=lambda job: job.step or 0)
    elif len(given.models) > 1:
        folders = folder_names(given.models)
        jobs = [
            replace(first, model=model, out=given.out / name) for model, name in zip(given.models, folders, strict=True)
        ]
    else:
        brief, output = _analyse(first, files)
        save_output(given.out, output, first.inputs)
        warnings = [f"Warning: {text}" for text in brief.warnings]
        print("\n".join([*warnings, *brief.findings, f"Wrote {given.out / REPORT}"]))
        jobs = []
    if jobs:
        _run_many(jobs)
    for job in jobs or [first]:
        discard(job.journal)


def _run_many(jobs: list[_Job]) -> None:
    given, briefs, failures = jobs[0].given, {}, {}
    workers = None if given.scheduler else given.workers or 0
    for job in jobs:
        job.check_folder()
    progress = ProgressLines("Checkpoints" if jobs[0].step is not None else "Models", len(jobs))
    with Comparison(given.out, jobs[0].command, jobs[0].inputs) as comparison:
        for outcome in run_jobs(_analyse, jobs, workers=workers, scheduler=given.scheduler):
            name = outcome.job.out.name
            if outcome.result is None:
                failures[name] = str(outcome.error)
                print(f"{name} failed: {outcome.error}", file=sys.stderr)
            else:
                briefs[outcome.index], output = outcome.result
                comparison.add(outcome.job.out, output)
                print(f"{name}: {briefs[outcome.index].findings[0]}", flush=True)
            progress.advance(1)
        if briefs:
            section = _compared([briefs[index] for index in sorted(briefs)], failures)
            report = Report(section.title, section, command=jobs[0].command)
            comparison.finish(output_files(report, section.summary, section.tables))
            warnings = [f"Warning: {text}" for text in section.warnings[len(failures) :]]
            print("\n".join([*warnings, f"Wrote {given.out / REPORT}"]))
    if failures:
        raise InputError(f"{len(failures)} of {len(jobs)} failed: {', '.join(failures)}")


def _compared(briefs: list[Brief], failures: dict[str, str]) -> Section:
    compare = across_models if briefs[0].step is None else across_steps

    def instead(note: str) -> Section:
        return Section("Comparison", note, summary={"analysed": [brief.name for brief in briefs]})

    return attempt("the comparison", lambda: compare(briefs, failures), instead)


def _analyse(job: _Job, files: Mapping[str, Sequence[Row]] | None = None) -> tuple[Brief, dict[str, bytes]]:
    """What a comparison needs of the job's results, and the files of their folder."""
    given = job.given
    hooked = job.technique == "weights" or getattr(given, "executor", None) == "hooks"
    opened = replace(OpenedModel.open(job.model, given, job.step, job.revision, hooked=hooked), files=files or {})
    command = TECHNIQUES[job.technique].command
    journal = Journal(job.journal, opened.model)
    results = journal.run(lambda: command(opened, given, **passed_to(command, given)))
    journal.save()  # in case this is cut off while it writes, or a later job of the same command is
    if given.by and job.technique != "weights" and not getattr(given, "text", None):
        results = {name: result.split(given.by) for name, result in results.items()}
    main = results["scores"]
    about: dict[str, object] = {"model": job.model, "revision": job.revision, "step": job.step}
    about |= {"data": given.data or ("test" if opened.task else None)}
    about |= {"bos": given.bos, "literal": given.literal, "set": given.set or None}
    about |= {name: getattr(given, name) for name in ("unequal", "only_correct", "chat")}
    about["columns"] = dict(Naming.of(given.columns).given) or None
    others = {name: result for name, result in results.items() if result is not main}
    unused = unused_flags(job.technique, given, of_task=opened.task is not None)
    results["scores"] = main = replace(main, summary={**main.summary, **about}, warnings=[*main.warnings, *unused])
    summary = {**main.summary, **{name: result.summary for name, result in others.items()}}
    tables = {"scores": main_table(main), **{name: result.to_frame() for name, result in others.items()}}
    for owner, result in results.items():
        tables |= {by_table(owner) if name == "by" else name: table for name, table in result.tables.items()}
    named = Path(job.model).resolve().name if Path(job.model).is_dir() else job.model
    subtitle = named + (f" at {job.revision}" if job.revision else "" if job.step is None else f" at step {job.step}")
    title = f"{'Report' if job.technique == 'report' else main.title}: {subtitle}"
    report = Report(title, *results.values(), command=job.command)
    stored = {stored_name(name): to_bytes(result) for name, result in results.items()}
    brief = Brief.of(job.out.name, job.step, list(results.values()))
    return brief, output_files(report, summary, tables, stored)

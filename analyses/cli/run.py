"""What every analysis's command does: check the command line, open each model, analyse it, and write the output."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from analyses.cli.comparison import compared
from analyses.cli.jobs import Job, compared_jobs, first_job, is_comparison
from analyses.cli.opened import OpenedModel, PromptFiles, check_data
from analyses.cli.outputs import file_contents, file_names, with_settings
from analyses.cli.parser import parser_for
from analyses.cli.techniques import load_command
from analyses.cli.unused_flags import refuse_unused_flags
from analyses.compare.brief import Brief
from analyses.compare.result import FILES as COMPARISON_FILES
from interp.devices import take_turn_at_gpus
from interp.errors import InputError, exit_status
from interp.flags import command_line, passed_to
from interp.jobs import Pool, open_pool, run_jobs, worker_number
from interp.measure.journal import Journal, discard
from interp.measure.workers import Workers
from interp.models.model import AnyModel
from interp.progress import ProgressLines
from interp.report.output import output_files
from interp.report.report import Report
from interp.results.folders import REPORT, ComparisonFolder, check_folder, save_output


@dataclass(frozen=True)
class _Analysed:
    brief: Brief
    files: dict[str, bytes]
    """Of the job's folder."""


def run_command(technique: str, argv: Sequence[str] | None = None) -> int:
    """`headwise TECHNIQUE ARGV...`. Gives the exit status."""
    parser = parser_for(technique)
    given = parser.parse_args(argv)

    def work() -> None:
        refuse_unused_flags(load_command(technique), parser, given)
        job = first_job(technique, given, command_line(parser.prog, argv))
        if is_comparison(given):
            _run_comparison(job)
        else:
            _run_one(job)

    return exit_status(work)


def _run_one(job: Job) -> None:
    _check_folder(job)
    prompt_files = check_data(job.given)
    with _pool_for_examples(job) as pool:
        analysed = _analyse(job, prompt_files, pool)
    save_output(job.out, analysed.files, job.input_files)
    _print_warnings(analysed.brief.warnings)
    print("\n".join(analysed.brief.findings))
    print(f"Wrote {job.out / REPORT}")
    discard(job.journal_folder)


def _run_comparison(first: Job) -> None:
    check_folder(first.out, COMPARISON_FILES, first.input_files)
    check_data(first.given)
    jobs = compared_jobs(first)
    for job in jobs:
        _check_folder(job)
    with ComparisonFolder(first.out, first.command_line, first.input_files) as comparison:
        briefs, failures = _analyse_each(jobs, comparison)
        if briefs:
            section = compared(briefs, failures)
            report = Report(section.title, section, command=first.command_line)
            comparison.finish(output_files(report, section.summary, section.tables))
            _print_warnings(section.warnings[len(failures) :])  # the failures come first, and have been printed
            print(f"Wrote {first.out / REPORT}")
    if failures:
        raise InputError(f"{len(failures)} of {len(jobs)} failed: {', '.join(failures)}")
    for job in jobs:
        discard(job.journal_folder)


def _pool_for_examples(job: Job) -> AbstractContextManager[Pool | None]:
    if job.given.workers is None and job.given.scheduler is None:
        return nullcontext()
    return open_pool(job.given.workers, job.given.scheduler, one_task=True)


def _open(job: Job, gpus_taken: int = 0) -> OpenedModel:
    """Local workers take the GPUs in turn, beginning after those that are taken."""
    given = job.given
    if (number := worker_number()) is not None:
        take_turn_at_gpus(given.device, gpus_taken + number)
    hooked = load_command(job.technique).from_weights or given.executor == "hooks"
    return OpenedModel.open(job.model, given, job.step, job.revision, hooked=hooked)


def _workers_copy(job: Job) -> AnyModel:
    return _open(job, gpus_taken=1).model


def _analyse(job: Job, prompt_files: PromptFiles | None = None, pool: Pool | None = None) -> _Analysed:
    """With a `pool`, its workers share the examples."""
    command = load_command(job.technique)
    given = job.given
    opened = replace(_open(job), prompt_files=prompt_files or {})
    model = opened.model if pool is None else Workers(pool, opened.model, partial(_workers_copy, job)).model

    journal = Journal(job.journal_folder, model)
    inputs = replace(opened, model=journal.model)
    results = journal.run(lambda: command.run(inputs, given, **passed_to(command.run, given)))
    journal.save()  # in case this is cut off while it writes, or a later job of the same command is

    if given.by:
        results = {name: result.split(given.by) for name, result in results.items()}
    results["scores"] = with_settings(results["scores"], job, opened.has_task and not command.one_prompt)
    files = file_contents(command, job, results)
    return _Analysed(Brief.of(job.out.name, job.step, list(results.values())), files)


def _analyse_each(jobs: list[Job], comparison: ComparisonFolder) -> tuple[list[Brief], dict[str, str]]:
    """The briefs of the jobs that succeed, in order, and the errors of the others by name."""
    given = jobs[0].given
    workers = given.workers
    if workers is None and not given.scheduler:
        workers = 0  # in this process
    briefs: dict[int, Brief] = {}
    failures: dict[str, str] = {}
    progress = ProgressLines("Models" if jobs[0].step is None else "Checkpoints", len(jobs))
    for outcome in run_jobs(_analyse, jobs, workers=workers, scheduler=given.scheduler):
        name = outcome.job.out.name
        if outcome.result is None:
            failures[name] = str(outcome.error)
            print(f"{name} failed: {outcome.error}", file=sys.stderr)
        else:
            briefs[outcome.index] = outcome.result.brief
            comparison.add(outcome.job.out, outcome.result.files)
            print(f"{name}: {outcome.result.brief.findings[0]}", flush=True)
        progress.advance(1)
    return [briefs[index] for index in sorted(briefs)], failures


def _check_folder(job: Job) -> None:
    check_folder(job.out, file_names(load_command(job.technique), job.given), job.input_files)


def _print_warnings(warnings: Sequence[str]) -> None:
    for text in warnings:
        print(f"Warning: {text}")

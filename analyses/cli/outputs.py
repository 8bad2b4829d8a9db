"""The files of one job's folder: their names, which are checked before any work, and their contents."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from analyses.cli.jobs import Job
from analyses.common.commands import Command, Results
from interp.data.header import Naming
from interp.report.output import output_files
from interp.report.report import Report
from interp.report.scores import Scores, main_table, stored_name, to_bytes
from interp.results.arrays import without_places


def file_names(command: Command, given: Namespace) -> list[str]:
    """All that the command may write, beside its report and summary."""
    outputs = command.outputs(given)
    results = ["scores", *outputs.results]
    tables = [*results, *outputs.tables]
    if given.by:
        tables += [_by_table(result) for result in results]
    return [*(f"{table}.csv" for table in tables), *map(stored_name, results), *outputs.files]


def with_settings(scores: Scores, job: Job, has_task: bool) -> Scores:
    """Its summary also says what the command line chose: the model, the examples, and how they were read."""
    given = job.given
    settings = {
        "model": job.model,
        "revision": job.revision,
        "step": job.step,
        "data": given.data or ("test" if has_task else None),
        "bos": given.bos,
        "literal": given.literal,
        "set": given.set or None,
        "unequal": given.unequal,
        "only_correct": given.only_correct,
        "chat": given.chat,
        "columns": dict(Naming.of(given.columns).given) or None,
    }
    settings |= {name: getattr(given, name) for name in ("system", "generate") if getattr(given, name) is not None}
    settings |= {name: getattr(given, name) for name in ("records", "template", "shots") if getattr(given, name)}
    if given.corrupt:
        settings["corrupt_data"] = str(given.corrupt)
    return replace(scores, summary={**scores.summary, **settings})


def file_contents(command: Command, job: Job, results: Results) -> dict[str, bytes]:
    main = results["scores"]
    summary = dict(main.summary)
    tables = {"scores": main_table(main)}
    for name, result in results.items():
        if result is not main:
            summary[name] = result.summary
            tables[name] = without_places(result.to_frame())
    for owner, result in results.items():
        for name, table in result.tables.items():
            tables[_by_table(owner) if name == "by" else name] = table
    title = f"{command.title or main.title}: {_model_title(job)}"
    report = Report(title, *results.values(), command=job.command_line)
    stored = {stored_name(name): to_bytes(result) for name, result in results.items()}
    return output_files(report, summary, tables, stored)


def _by_table(result: str) -> str:
    """The name of a result's table of groups."""
    return "by" if result == "scores" else f"{result}-by"


def _model_title(job: Job) -> str:
    path = Path(job.model)
    name = path.resolve().name if path.is_dir() else job.model
    if job.revision:
        return f"{name} at {job.revision}"
    if job.step is not None:
        return f"{name} at step {job.step}"
    return name

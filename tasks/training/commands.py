"""What `headwise train` and the other commands of tasks do and print."""

import json
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from interp.errors import InputError
from interp.flags import passed_to
from interp.report.output import write_output
from interp.report.report import Report
from interp.results.folders import check_folder
from interp.results.intervals import proportion_interval
from interp.textfiles import read_text
from tasks.recipe import Recipe
from tasks.registry import TASKS, defaults, parse_settings
from tasks.training.evaluation import Evaluation, evaluate, generate
from tasks.training.grid import read_grid
from tasks.training.loop import make_spec, train_spec
from tasks.training.runs import load
from tasks.training.sweep import run_sweep
from tasks.training.sweep_report import TABLES, sweep_section


def _list(options: Namespace) -> None:
    """Name the tasks and their settings."""
    for name, kind in TASKS.items():
        print(f"{name:<12}{(kind.__doc__ or '').splitlines()[0]}")
        if settings := defaults(kind):
            print(" " * 12 + "settings: " + ", ".join(f"{key}={value}" for key, value in settings.items()))
    print("\nEvery task also takes: " + ", ".join(defaults(Recipe)))


def _train(options: Namespace) -> None:
    """Train a model; the same command resumes an interrupted run."""
    spec = make_spec(options.task, options.seed, parse_settings(options.set))
    run = train_spec(spec, out=options.out, overwrite=options.overwrite, device=options.device, progress=True)
    print(f"{options.out}: {run.step} steps, {run.task.progress(run.history.iloc[-1].to_dict())}")


def _evaluate(options: Namespace) -> None:
    """Measure a run's accuracy, or its BLEU and perplexity."""
    run = load(options.run, task=options.task)
    settings: dict[str, Any] = parse_settings(options.set)
    run.task_with(**settings)
    result = evaluate(run, **passed_to(evaluate, options), **settings)
    if result.bleu is None:
        _print_accuracy(result, options)
    else:
        _print_bleu(result, options)


def _print_accuracy(result: Evaluation, options: Namespace) -> None:
    low, high = proportion_interval(result.examples - result.wrong, result.examples)
    split = "all" if options.exhaustive else options.split
    if options.json:
        record = {"accuracy": result.accuracy, "examples": result.examples, "wrong": result.wrong, "split": split}
        if not options.exhaustive:
            record |= {"low": low, "high": high}
        tables = {"slices": result.slices.to_dict("records"), "errors": result.errors.to_dict("records")}
        print(json.dumps(record | tables | {"warnings": result.warnings}))
        return
    scope = "all inputs" if options.exhaustive else f"{split} split; 95% interval {low:.4%} to {high:.4%}"
    print(f"accuracy {result.accuracy:.4%}: {result.wrong:,} wrong of {result.examples:,} ({scope})")
    for warning in result.warnings:
        print(f"warning: {warning}")
    for table in (result.slices.drop(columns=["low", "high"]), result.errors.head(10)):
        if len(table):
            print("\n" + table.to_string(index=False))


def _print_bleu(result: Evaluation, options: Namespace) -> None:
    if options.json:
        record = {"bleu": result.bleu, "perplexity": result.perplexity, "examples": result.examples}
        errors = result.errors.to_dict("records")
        print(json.dumps(record | {"split": options.split, "errors": errors, "warnings": result.warnings}))
        return
    scope = f"{result.examples:,} sentences of the {options.split} split"
    print(f"BLEU {result.bleu:.2f}, perplexity {result.perplexity:.2f} ({scope})")
    for warning in result.warnings:
        print(f"warning: {warning}")


def _generate(options: Namespace) -> None:
    """Answer prompts."""
    run = load(options.run, task=options.task)
    chosen = passed_to(generate, options)
    if options.file is None:
        print(generate(run, options.prompt, **chosen)[0])
        return
    lines = read_text(options.file).split("\n")
    prompts = {index: line for index, line in enumerate(lines) if line.strip()}
    if not prompts:
        raise InputError(f"{options.file} is empty")
    for index, line in prompts.items():
        try:
            run.task.encode(line)
        except InputError as error:
            raise InputError(f"{options.file}, line {index + 1}: {error}") from error
    answers = dict(zip(prompts, generate(run, list(prompts.values()), **chosen), strict=True))
    print("\n".join(answers.get(index, "") for index in range(max(prompts) + 1)))  # line for line, blank ones too


def _sweep(options: Namespace) -> None:
    """Train a grid of runs; the same command does only what is left."""
    grid = read_grid(options.file)
    check_folder(options.out, [f"{name}.csv" for name in TABLES], [options.file])
    result = run_sweep(grid, options.out, **passed_to(run_sweep, options), announce=partial(print, flush=True))
    section = sweep_section(result)
    report = Report(f"A sweep of {grid.task}", section, command=options.command_line)
    path = write_output(options.out, report, section.summary, section.tables)
    print(f"\n{result.cells.to_string(index=False)}\n\n{section.finding}\nWrote {path}")
    result.require_success()


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "list": _list,
    "train": _train,
    "evaluate": _evaluate,
    "generate": _generate,
    "sweep": _sweep,
}

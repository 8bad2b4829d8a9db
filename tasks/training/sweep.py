"""Train and test every run of a grid. The same call after an interruption does only what is left."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pandas as pd

from interp.devices import Device, checked_device
from interp.errors import InputError
from interp.files import json_bytes, write_files
from interp.flags import Flag
from interp.jobs import Outcome, run_jobs
from interp.ledger import in_the_way, is_vacant, require_writable
from interp.progress import ProgressLines
from tasks.training.evaluation import evaluate
from tasks.training.grid import Grid, Point
from tasks.training.loop import train_spec
from tasks.training.run_files import HISTORY_COLUMNS, RESUME, RUN, Folder, check_run_folder
from tasks.training.trainer import torch_threads

TIMING = "timing.json"
_FAILURES_NAMED = 10
_MEASURED = ["accuracy", "examples", "wrong", "steps", "cpu_seconds", "seconds"]


@dataclass(frozen=True, eq=False)
class SweepResult:
    grid: Grid
    folder: Path
    """Holds each run's folder, under the run's name."""
    runs: pd.DataFrame
    """A row a run, in the grid's order: `run`, the varied settings, `seed`, `status`, its test results and `error`."""
    histories: pd.DataFrame
    """Every run's history, after a column `run`."""
    warnings: tuple[str, ...]

    @property
    def failed(self) -> pd.DataFrame:
        return self.runs[self.runs.status == "failed"]

    @property
    def measure(self) -> str:
        """The column of `runs` that says how good a run is."""
        return "bleu" if "bleu" in self.runs else "accuracy"

    @property
    def cells(self) -> pd.DataFrame:
        """The measure on test data over the seeds that finished, for each combination of settings."""
        varied = list(self.grid.varied)
        groups = self.runs.groupby(varied or (lambda _: 0), sort=False)[self.measure]
        cells = groups.agg(finished="count", mean="mean", std="std", lowest="min", highest="max")
        return cells.reset_index(drop=not varied)

    def require_success(self) -> None:
        if len(self.failed):
            reasons = "; ".join(f"{row.run} ({row.error})" for row in self.failed.head(_FAILURES_NAMED).itertuples())
            more = "; results.csv has the rest" if len(self.failed) > _FAILURES_NAMED else ""
            raise InputError(f"{len(self.failed)} of {len(self.runs)} runs failed: {reasons}{more}")


def run_sweep(
    grid: Grid,
    out: Folder,
    *,
    workers: Annotated[
        int | None, Flag("Processes. By default, one a core; 0 for this one.", metavar="N", type=int)
    ] = None,
    scheduler: Annotated[
        str | None, Flag("Or a Dask scheduler, whose workers all reach DIR.", metavar="ADDRESS")
    ] = None,
    overwrite: Annotated[bool, Flag("Train again the runs that are there.")] = False,
    device: Device = "cpu",
    announce: Callable[[str], None] = lambda line: None,
) -> SweepResult:
    """Runs go to `out/runs/NAME`. `announce` is given a line as each ends."""
    points = grid.points()
    folder = Path(out).resolve() / "runs"
    if scheduler is None:  # a cluster may have devices that this machine lacks
        checked_device(device)
    _check_folders(folder, points, overwrite)
    job = partial(_train_and_test, folder=folder, overwrite=overwrite, device=device)
    outcomes = run_jobs(job, points, workers=workers, scheduler=scheduler)
    folder.mkdir(parents=True, exist_ok=True)
    rows: dict[int, dict[str, Any]] = {}
    progress = ProgressLines("Sweep", len(points))
    for outcome in outcomes:
        row = _row(outcome)
        rows[outcome.index] = row
        announce(f"[{len(rows)}/{len(points)}] {_described(row)}")
        if row["status"] == "skipped":
            progress.skip(1)
        else:
            progress.advance(1)
    return _result(grid, folder, points, [rows[index] for index in range(len(points))])


def _row(outcome: Outcome[Point, dict[str, Any]]) -> dict[str, Any]:
    point = outcome.job
    found = outcome.result or {"status": "failed"}
    return {"run": point.name, **point.varied, "seed": point.spec.seed, "error": outcome.error} | found


def _described(row: dict[str, Any]) -> str:
    measure = "bleu" if "bleu" in row else "accuracy"
    detail = row["error"] or f"test {measure} {row[measure]:.4f}"
    return f"{row['run']} {row['status']}: {detail}"


def _result(grid: Grid, folder: Path, points: list[Point], rows: list[dict[str, Any]]) -> SweepResult:
    measured = [column for column in ("bleu", "perplexity") if any(column in row for row in rows)]
    measured += [column for column in _MEASURED if column not in grid.varied]
    runs = pd.DataFrame(rows, columns=["run", *grid.varied, "seed", "status", *measured, "error"])
    history = [{"run": row["run"], **line} for row in rows for line in row.get("history", [])]
    return SweepResult(
        grid,
        folder,
        runs.astype({"examples": "Int64", "wrong": "Int64", "steps": "Int64"}),
        pd.DataFrame(history, columns=["run", *HISTORY_COLUMNS]),
        tuple(dict.fromkeys(warning for point in points for warning in point.spec.task.warnings())),
    )


def _check_folders(folder: Path, points: list[Point], overwrite: bool) -> None:
    require_writable(folder)
    for point in points:
        out = folder / point.name
        if os.path.lexists(out) and (overwrite or not (out / RUN).exists()):
            check_run_folder(out, point.spec.recipe)
            if not is_vacant(out / TIMING) and not _is_timing(out):
                raise in_the_way(out, [TIMING])


def _train_and_test(point: Point, *, folder: Path, overwrite: bool, device: str) -> dict[str, Any]:
    """On one thread wherever it runs, so that the weights do not depend on the runner."""
    out = folder / point.name
    status = _status(out, overwrite)
    if status != "skipped" and _is_timing(out):
        (out / TIMING).unlink()
    with torch_threads(1):
        cpu = time.thread_time()
        clock = time.perf_counter()
        run = train_spec(point.spec, out=out, overwrite=overwrite, device=device, progress=False)
        if status == "trained" and is_vacant(out / TIMING):  # the time of an interrupted run is unknown
            timing = {
                "cpu_seconds": round(time.thread_time() - cpu, 2),
                "seconds": round(time.perf_counter() - clock, 2),
            }
            write_files(out, {TIMING: json_bytes(timing)})
        tested = evaluate(run, device=device)
    found = {"status": status, "accuracy": tested.accuracy, "examples": tested.examples, "wrong": tested.wrong}
    if tested.bleu is not None:
        found |= {"bleu": tested.bleu, "perplexity": tested.perplexity}
    return found | _timing(out) | {"steps": run.step, "history": run.history.to_dict("records")}


def _status(out: Path, overwrite: bool) -> str:
    """What is about to be done with the run in this folder."""
    if overwrite:
        return "trained"
    if (out / RUN).exists():
        return "skipped"
    if (out / RESUME).exists():
        return "resumed"
    return "trained"


def _is_timing(folder: Path) -> bool:
    timing = _timing(folder)
    return bool(timing) and json.dumps(timing, indent=2).encode() + b"\n" == (folder / TIMING).read_bytes()


def _timing(folder: Path) -> dict[str, float]:
    try:
        record = json.loads((folder / TIMING).read_bytes())
        return {key: float(record[key]) for key in ("cpu_seconds", "seconds")}
    except (OSError, ValueError, KeyError, TypeError):
        return {}

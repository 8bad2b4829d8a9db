"""Whole commands, each in a fresh process under a memory cap: `python -m benchmarks.commands`. Needs Linux.

The small ones show the time to start. The others are given input past a stated limit, and must refuse it.
"""

import gzip
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.textfiles import MAX_BYTES, MAX_ROWS

CAP_BYTES = 2 * 10**9

STARTS = {
    "`headwise list`": "list",
    "`headwise generate`, one prompt": "generate run 3,9,1",
    "`headwise train`, one step": "train max-list --set steps=1 pool=256 --overwrite --out one",
    "`headwise ablate` on a run folder, 20 examples": "ablate run --examples 20 --out out",
}

_ABLATE = "ablate run --out out"
REFUSALS = {
    "A file of 257 MB": (f"{_ABLATE} --data large.csv", "limit of 256 MB"),
    "A gzip file that holds 1 GB": (f"{_ABLATE} --data packed.csv.gz", "limit of 256 MB"),
    "1,000,001 rows, 240 MB": (f"{_ABLATE} --data rows.csv", "limit of 1,000,000 rows"),
    "6,000,000 rows as one JSON list": (f"{_ABLATE} --data list.json", "limit of 1,000,000 rows"),
    "A prompt of 200 MB, in CSV": (f"{_ABLATE} --data prompt.csv", "limit of 131,072"),
    "A prompt of 200 MB, in JSON Lines": (f"{_ABLATE} --data prompt.jsonl", "context of 10"),
    "The last of 1,000,000 prompts is too long": (f"{_ABLATE} --data last.csv", "row 1000000"),
    "A billion examples": (f"{_ABLATE} --examples 1000000000", "2,000,000"),
    "A sweep of a million runs": ("sweep grid.toml --out sweep", "limit of 10,000"),
    "A beam of a million": ("generate run 3,9,1 --beam 1000000", "1 to 200"),
}
"""A command, and what its message must say."""


@dataclass(frozen=True)
class Ending:
    status: int
    errors: str
    seconds: float


def write_inputs(folder: Path) -> None:
    hw.train("max-list", out=folder / "run", steps=1, pool=256, progress=False)
    header = "clean,answer\n"
    row = f"3 9 1{' ' * 230},9\n"
    long_prompt = "3 " * 100_000_000
    with (folder / "large.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 2**20)
    (folder / "packed.csv.gz").write_bytes(gzip.compress(bytes(2**24)) * 64)
    (folder / "rows.csv").write_text(header + row * (MAX_ROWS + 1))
    (folder / "list.json").write_text("[" + ",".join(['{"clean":"3 9 1","answer":"9"}'] * 6 * MAX_ROWS) + "]")
    (folder / "prompt.csv").write_text(f"{header}{long_prompt},3\n")
    (folder / "prompt.jsonl").write_text(f'{{"clean": "{long_prompt}", "answer": "3"}}\n')
    (folder / "last.csv").write_text(header + row * (MAX_ROWS - 1) + "3 " * 5000 + ",3\n")
    thousand = list(range(1, 1001))
    (folder / "grid.toml").write_text(f'task = "max-list"\nseeds = {thousand}\n[grid]\nsteps = {thousand}\n')


def run_capped(command: str, folder: Path) -> Ending:
    """Each thread takes a stack and a heap of its own, so there are two whatever the machine."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "headwise", *command.split()],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        assert process.stderr is not None
        errors = process.stderr.read()
        status = process.wait()
    return Ending(status, errors, time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        print_heading("Command", "Seconds")
        for label, command in STARTS.items():
            print(table_line(label, _seconds(command, folder, 0, "")), flush=True)
        print()
        print_heading("Input", "Seconds to refuse")
        for label, (command, message) in REFUSALS.items():
            print(table_line(label, _seconds(command, folder, 2, message)), flush=True)


def _seconds(command: str, folder: Path, status: int, message: str) -> str:
    endings = [run_capped(command, folder) for _ in range(3)]
    for ending in endings:
        if ending.status != status or message not in ending.errors:
            raise SystemExit(f"headwise {command} ended with status {ending.status}: {ending.errors}")
    return f"{median(ending.seconds for ending in endings):.1f}"


if __name__ == "__main__":
    main()

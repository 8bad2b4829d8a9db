"""GPT-2's IOI circuit, now and at an earlier commit: `python -m benchmarks.circuit`. It needs the git history."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.markdown import print_heading, table_line

ROOT, EARLIER, TARGET = Path(__file__).parent.parent, "04100ee", 0.6


def run(code: Path, out: Path) -> tuple[float, dict[str, float]]:
    """The seconds of the whole command, and its summary."""
    began, line = (
        time.perf_counter(),
        [sys.executable, "-m", "analyses.circuit", "gpt2", "--data", "ioi", "--out", str(out)],
    )
    subprocess.run(line, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, check=True, capture_output=True)
    return time.perf_counter() - began, json.loads((out / "summary.json").read_text())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        (earlier := Path(name) / "code").mkdir()
        archive = subprocess.run(["git", "archive", EARLIER], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        runs = {"Now": run(ROOT, Path(name) / "now"), EARLIER: run(earlier, Path(name) / "then")}
    (now, ours), (then, theirs) = runs.values()
    print_heading("Code", "Seconds", "Edges", "Faithfulness", "CMD")
    for label, (seconds, summary) in runs.items():
        print(
            table_line(
                label, f"{seconds:.0f}", summary["edges"], f"{summary['faithfulness']:.5f}", f"{summary['cmd']:.5f}"
            )
        )
    if not abs(ours["faithfulness"] - theirs["faithfulness"]) <= 1e-4:
        raise SystemExit("the circuits differ in faithfulness")
    print(f"\nNow over then: {now / then:.0%}; the target is at most {TARGET:.0%}.")


if __name__ == "__main__":
    main()

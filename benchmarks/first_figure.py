"""How long a report takes to show its first figure: `python -m benchmarks.first_figure [REPORT.html]`.

By default the report is that of `headwise report gpt2 --data ioi`, which is made first. It needs Chromium on PATH.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

_RUNS = 5
_WATCH = """
window.shown = new Promise((resolve) => {
  const watcher = new MutationObserver(() => {
    if (!document.querySelector("figure[data-drawn]:not(.table)")) return;
    watcher.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000)));
  });
  watcher.observe(document, { subtree: true, attributeFilter: ["data-drawn"] });
});
"""
"""The seconds from the start of navigation until after the first frame that holds a figure."""


def seconds_to_first_figure(report: Path) -> float:
    """In a new browser, so that nothing is cached."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.add_init_script(_WATCH)
        page.goto(report.resolve().as_uri(), wait_until="commit")
        return float(page.evaluate("shown"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(sys.argv[1]) if sys.argv[1:] else Path(folder) / "report.html"
        if not sys.argv[1:]:
            command = [sys.executable, "-m", "headwise", "report", "gpt2", "--data", "ioi", "--out", folder]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times = [seconds_to_first_figure(report) for _ in range(_RUNS)]
    print(f"First figure after {statistics.median(times):.2f} s (median of {_RUNS}; at most {max(times):.2f} s)")


if __name__ == "__main__":
    main()

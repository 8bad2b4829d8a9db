"""Every notebook at a small size, and what JupyterLab makes of a result."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import corpora
import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
SMALL = "SIZE = dict(steps=40, pool=512, batch_size=32, warmup=5, eval_every=20, checkpoint_every=20); EXAMPLES = {}"
PLOT = "application/vnd.plotly.v1+json"


def executed(path, folder):
    notebook = nbformat.read(path, 4)
    (size,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    size.source = SMALL.format(2 if "gpt2" in path.name else 24) + f"; CORPUS = {str(corpora.write(folder / 'text'))!r}"
    return NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()


def plots(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", []) if PLOT in output.get("data", {})]


@pytest.mark.parametrize("path", NOTEBOOKS[1:], ids=lambda path: path.stem)
def test_a_notebook_runs_and_stores_no_library(path, tmp_path):
    notebook = executed(path, tmp_path)
    assert plots(notebook)
    assert len(json.dumps(notebook)) < 1_500_000  # plotly.js alone is over 4 MB


def test_the_first_notebook_draws_offline_in_jupyterlab(tmp_path, request):
    nbformat.write(notebook := executed(NOTEBOOKS[0], tmp_path), tmp_path / "start.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", "--IdentityProvider.token=test"]
    options += ["--LabApp.news_url=", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    home = {name: str(tmp_path / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR")}
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=os.environ | home
    ) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            page, outside = request.getfixturevalue("browser").new_page(viewport={"width": 1200, "height": 7000}), []
            page.route(
                lambda url: not url.startswith(f"http://127.0.0.1:{port}/"),
                lambda route: (outside.append(route.request.url), route.abort()),
            )
            page.goto(f"http://127.0.0.1:{port}/lab/tree/start.ipynb?token=test", timeout=120_000)
            expect(page.locator(".jp-OutputArea .cartesianlayer")).to_have_count(len(plots(notebook)), timeout=180_000)
            expect(page.locator(".jp-OutputArea code", has_text="<start>")).to_have_count(1)
            page.screenshot(path=tmp_path / "lab.png")
            assert outside == []
        finally:
            server.terminate()

"""Every notebook at a small size, and what JupyterLab makes of a result."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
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
    examples = 2 if re.search("gpt2|smollm2", path.name) else 24
    size.source = SMALL.format(examples) + f"; CORPUS = {str(corpora.write(folder / 'text'))!r}"
    return NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()


def plots(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", []) if PLOT in output.get("data", {})]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_stores_no_library(path, tmp_path):
    notebook = executed(path, tmp_path)
    assert plots(notebook) or "<iframe" in json.dumps(notebook)
    assert len(json.dumps(notebook)) < 2_000_000  # plotly.js alone is over 4 MB
    assert (
        "load_pretrained" in path.read_text("utf-8") or "widgets" not in notebook.metadata
    )  # a download has the hub's own bar


EXPORTED = """
import headwise as hw, torch
from models import random_model
data = hw.Batch.from_tokens(torch.arange(24).reshape(3, 8) % 11, [1, 2, 3])
scores = hw.ablate(random_model(), data, components="all")
display(scores)
scores.figures["Effect of ablation"].update_layout(title="My own title")
"""


def test_an_exported_notebook_keeps_every_figure_in_a_dark_theme_and_with_no_frame(tmp_path, request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(EXPORTED)]), tmp_path / "own.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--to", "html", "--theme", "dark", "--execute", "own.ipynb"]
    subprocess.run(command, cwd=tmp_path, check=True)
    page = request.getfixturevalue("browser").new_page(offline=True, color_scheme="null")
    page.goto((tmp_path / "own.html").as_uri())

    def pictures():
        drawn = "(images) => images.filter((image) => image.naturalWidth).map((image) => image.alt)"
        return page.locator("img:visible").evaluate_all(drawn)

    page.locator("iframe").scroll_into_view_if_needed()
    explorer = page.frame_locator("iframe")
    expect(explorer.locator("figure.map .cells rect")).to_have_count(4)
    expect(explorer.locator("body")).to_have_css("background-color", "rgb(18, 22, 28)")
    plots = ["Effect of ablation: other components", "My own title"]
    assert pictures() == plots
    page.evaluate("document.querySelectorAll('iframe, script, .jp-OutputArea style').forEach((node) => node.remove())")
    assert pictures() == ["Effect of ablation", "Attention of the top heads", *plots]


@contextmanager
def jupyterlab(tmp_path, request, name):
    """A page on a notebook. Every request to another address is refused, and fails the test."""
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
            page, outside = request.getfixturevalue("browser").new_page(viewport={"width": 1200, "height": 1300}), []
            page.route(
                lambda url: not url.startswith(f"http://127.0.0.1:{port}/"),
                lambda route: (outside.append(route.request.url), route.abort()),
            )
            page.goto(f"http://127.0.0.1:{port}/lab/tree/{name}?token=test", timeout=120_000)
            yield page
            assert outside == []
        finally:
            server.terminate()


STORY = (
    "The lighthouse keeper climbed the stairs every evening, and every evening his cat climbed them too. When the lamp "
    "was lit, the keeper wrote the weather in a green book, and the cat sat on the green book until the keeper gave "
    "up writing. Ships passed, and none of them knew about it"
)
CELLS = [
    "import headwise as hw\nprint('before')\nrun = hw.train('max-list', steps=1500)\nprint('after')",
    f"model = hw.load_pretrained('distilgpt2')\nhw.attention(model, {STORY!r}, max_tokens=1)",
]


def test_any_head_can_be_explored_in_jupyterlab_offline_and_after_a_reload_with_no_kernel(tmp_path, request):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, path := tmp_path / "own.ipynb")

    def menu(*labels):
        for label in labels:
            page.locator(".lm-MenuBar-itemLabel, .lm-Menu-itemLabel").get_by_text(label, exact=True).last.click()

    def choose(head):
        explorer = page.frame_locator(".jp-OutputArea iframe")
        explorer.locator("figure.attention").get_by_label("Head").select_option(head, timeout=240_000)
        expect(explorer.locator("#inspector")).to_have_attribute("data-shown", head)
        expect(explorer.locator("figure.attention")).to_contain_text(f"attention of {head}")
        expect(explorer.locator("#inspector")).to_contain_text("entropy")
        assert explorer.locator("figure.attention .y-labels text").count() >= 60
        explorer.locator("figure.attention .cells rect").first.hover()
        expect(explorer.locator("#tip")).to_have_text("<|endoftext|> (0) \u2192 <|endoftext|> (0): 1")

    with jupyterlab(tmp_path, request, path.name) as page:
        page.get_by_text("| Idle").wait_for(timeout=120_000)
        menu("Run", "Run All Cells")
        page.locator(".jp-OutputArea progress").first.wait_for(timeout=120_000)
        page.locator(".jp-OutputArea iframe").wait_for(timeout=240_000)
        finding = page.locator(".jp-OutputArea p", has_text="score of").inner_text()
        first, second, *_ = (f"L4H{head}" for head in range(12) if f"L4H{head} " not in finding)
        choose(first)
        menu("File", "Save Notebook")
        page.get_by_text("Saving completed").wait_for()
        menu("Kernel", "Shut Down Kernel")
        page.get_by_text("No Kernel").first.wait_for()
        page.reload()
        choose(second)
        page.screenshot(path=tmp_path / "lab.png")
        expect(page.locator(".jp-OutputArea progress")).to_have_count(0)
        expect(page.locator(".jp-OutputArea").first).to_have_text("before after", use_inner_text=True)
    assert path.stat().st_size < 600_000

import functools
import os
from pathlib import Path
from types import SimpleNamespace

import browsing
import families
import pytest
import torch
from hypothesis import HealthCheck, settings

import interp
import tasks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and a second thread only waits


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setitem(os.environ, "HEADWISE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name) gives the `folder` of a tiny model, Hugging Face's `original`, and our loaded `model`."""

    @functools.cache
    def make(name, **options):
        folder = tmp_path_factory.mktemp(name)
        original = families.save(folder, name, **options)
        return SimpleNamespace(folder=folder, original=original, model=interp.load_pretrained(folder))

    return make


@pytest.fixture(scope="session")
def addition_run(tmp_path_factory):
    """The folder of a barely trained `addition` model."""
    folder = tmp_path_factory.mktemp("runs") / "addition"
    tasks.train("addition", out=folder, steps=20, pool=512, checkpoint_every=10)
    return folder


@pytest.fixture(scope="session")
def ioi_file():
    return Path(__file__).parent.parent / "examples" / "ioi-8.csv"


@pytest.fixture(scope="module")
def browser():
    """For a module at a time: while it runs, Playwright holds the thread's event loop, which Dask and Jupyter need."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browsing.chromium())

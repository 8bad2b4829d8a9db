"""Every kind of model opens as one typed value, and nothing outside `interp/models/` asks what kind it was."""

import ast
from pathlib import Path

import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from interp.measure.journal import Journal
from interp.models.opening import open_model

ROOT = Path(hw.__file__).parents[1]
SIGNS_OF_A_KIND = {"original_model", "hook_dict", "_orig_mod", "is_bridge", "is_users_own", "adapter_for"}
BUILD_OUR_OWN = {"interp/backends/architectures.py"}
"""It defines a model, and so has a `hook_dict` of its own."""


def questions_of_kind(tree):
    for node in ast.walk(tree):
        words = {getattr(node, field, None) for field in ("id", "attr", "name")}
        if isinstance(node, ast.Constant):
            words = {node.value}
        if words & SIGNS_OF_A_KIND:
            yield node.lineno
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "hasattr", "getattr", "type"):
            subject = ast.unparse(node.args[0]).split(".")
            if subject[-1] == "model" or subject[-2:] in (["model", "module"], ["model", "cfg"]):
                yield node.lineno


def test_nothing_outside_the_models_folder_asks_what_kind_a_model_is():
    assert len(list(questions_of_kind(ast.parse("isinstance(self.model, A) or x.original_model")))) == 2
    paths = [path for package in ("analyses", "headwise", "interp", "tasks") for path in (ROOT / package).rglob("*.py")]
    names = {path.relative_to(ROOT).as_posix() for path in paths} - BUILD_OUR_OWN
    outside = sorted(name for name in names if not name.startswith("interp/models/"))
    found = [f"{name}:{line}" for name in outside for line in questions_of_kind(ast.parse((ROOT / name).read_text()))]
    assert len(outside) > 100 and found == []


@pytest.mark.lens
def test_a_compiled_or_open_model_is_the_same_model():
    module = random_model()
    model = open_model(module)
    assert open_model(model) is model
    assert open_model(torch.compile(module, backend="eager")).module is module
    data = random_batch(model.config)
    assert hw.ablate(model, data).to_frame().equals(hw.ablate(module, data).to_frame())


def test_a_journal_travels_on_the_opened_model_alone(tmp_path):
    module = random_model()
    model = open_model(module)
    journal = Journal(tmp_path, model)
    before = set(vars(module))
    assert journal.run(lambda: set(vars(module))) == before
    assert journal.model.journal is journal
    assert model.journal is None


def test_what_is_no_model_is_refused():
    with pytest.raises(hw.InputError, match="not a str"):
        open_model("gpt2")

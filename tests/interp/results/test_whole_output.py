"""An output folder is one whole result, and nothing that a report wants can lose one."""

import errno
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import families
import pandas as pd
import pytest
import torch
import transformers
from paths import STORED

import headwise as hw
import tasks
from analyses.ablate.view import AblationView
from headwise.__main__ import main
from interp.report.contents import Contents

RUN = STORED / "run-1"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("interp.report.page.get_plotlyjs", str)


@pytest.fixture(scope="module")
def results():
    run = tasks.load(RUN)
    return hw.ablate(run.model, run.task.data("test", 8)), hw.attribute(run.model, run.task.pairs("test", 6))


@pytest.fixture
def saved(results):
    """The files of each result."""
    for number, result in enumerate(results):
        result.save(f"alone-{number}")
    return [visible(f"alone-{number}") for number in range(2)]


def visible(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def before_each_change(patch, action):
    """Of which file has which name."""

    def watched(method):
        def call(path, *arguments, **options):
            action()
            return method(path, *arguments, **options)

        return call

    patch.setattr(Path, "replace", watched(Path.replace))
    patch.setattr(Path, "unlink", watched(Path.unlink))


def test_a_kill_at_any_moment_of_a_save_leaves_no_mixture(results, saved, monkeypatch):
    results[0].save("out")
    moments = []

    def copy():
        moments.append(Path(shutil.copytree("out", f"killed-{len(moments)}")))

    with monkeypatch.context() as patch:
        before_each_change(patch, copy)
        results[1].save("out")
    assert any(visible(folder) not in saved for folder in moments)
    for folder in moments:
        found = visible(folder)
        assert any(found.items() <= whole.items() for whole in saved)
        assert found in saved or "summary.json" not in found
        if "scores.safetensors" not in found:
            with pytest.raises(hw.InputError, match="holds no result"):
                hw.Scores.load(folder)
        results[0].save(folder)
        assert visible(folder) == saved[0] and not list(folder.glob(".*.tmp"))


def test_a_signal_between_the_renames_waits(results, saved, monkeypatch):
    results[0].save("out")
    replace = Path.replace

    def signalled(path, target):
        signal.raise_signal(signal.SIGINT)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", signalled)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            results[1].save("out")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert visible("out") == saved[1]


def test_two_saves_into_one_folder_take_turns(results, saved, monkeypatch):
    """The second begins when the first has moved half of its files in, and the first goes on once it waits."""
    replace, first, second, stalled = Path.replace, threading.get_ident(), [], threading.Event()
    monkeypatch.setattr("interp.ledger._QUIET_WAIT", 0)
    monkeypatch.setattr("interp.ledger.print", lambda *_, **__: stalled.set(), raising=False)

    def overtaken(path, target):
        if threading.get_ident() == first and target.name == "report.html":
            second.append(pool.submit(results[1].save, "out"))
            second[0].add_done_callback(lambda _: stalled.set())
            stalled.wait()
        return replace(path, target)

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(Path, "replace", overtaken)
        results[0].save("out")
        second[0].result()
    assert visible("out") == saved[1]


def test_a_comparison_that_is_cut_off_is_never_mixed_with_another(monkeypatch):
    def compare(examples):
        return main(["ablate", RUN, "--checkpoints", "--examples", examples, "--out", "out"])

    def interrupt(*_):
        raise KeyboardInterrupt

    assert compare(8) == 0
    with monkeypatch.context() as patch:
        patch.setattr("analyses.cli.run.ProgressLines", lambda *_: SimpleNamespace(advance=interrupt))
        assert compare(6) == 130
    assert [json.loads(path.read_text())["examples"] for path in Path("out").rglob("summary.json")] == [6]
    assert main(["ablate", RUN, "--examples", 4, "--out", "out"]) == 0
    assert [json.loads(path.read_text())["examples"] for path in Path("out").rglob("summary.json")] == [4]


def test_a_full_disk_names_the_file_and_leaves_the_earlier_result(results, saved, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    results[1].save("out")
    monkeypatch.setattr(os, "fsync", full)
    assert main(["ablate", RUN, "--examples", 4, "--out", "out"]) == 2
    assert f"No space left on device: 'out{os.sep}" in capsys.readouterr().err
    assert visible("out") == saved[1] and not list(Path("out").glob(".*.tmp"))


def hybrid(kind, vocabulary):
    """Only its second layer has attention."""
    shape = {"vocab_size": vocabulary, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    if kind == "lfm2":
        config = transformers.Lfm2Config(**shape, layer_types=["conv", "full_attention"])
    else:
        layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        config = transformers.JambaConfig(**shape, **layers, use_mamba_kernels=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config.initializer_range = 0.3
        return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["lfm2", "jamba"])
def test_a_hybrid_models_result_is_written(kind):
    tokenizer = families.tokenizer()
    original = hybrid(kind, len(tokenizer))
    original.save_pretrained("model")
    tokenizer.save_pretrained("model")
    flags = ["--data", "ioi", "--examples", 4, "--method", "zero", "--metric", "logprob"]
    assert main(["ablate", "model", "--components", "L0.mlp,L1H0", *flags, "--out", "out"]) == 0
    found = hw.Scores.load("out")
    assert not any("Left out" in warning for warning in found.warnings)
    assert {head[:2] for panel in found.profile.panels for head in panel.heads} == {"L1"}

    data = hw.load_dataset("ioi", hw.load_pretrained("model"), examples=4)

    def logprob():
        rows = zip(data.prompts, data.answers[:, 0], strict=True)
        return sum(original(row[row >= 0][None]).logits[0, -1].log_softmax(0)[answer] for row, answer in rows) / 4

    clean = logprob()
    original.model.layers[0].feed_forward.register_forward_hook(lambda _, __, output: output * 0)
    assert found["L0.mlp"] == pytest.approx((clean - logprob()).item(), abs=1e-4)


def broken(*_, **__):
    raise ZeroDivisionError("on purpose")


@pytest.mark.parametrize(
    "failing",
    [
        "analyses.common.attention_panels.patterns",
        "analyses.common.evidence.answer_labels",
        "analyses.ablate.predictions.questions",
        "analyses.common.unit_evidence._top_examples",
        (AblationView, "finding"),
        (AblationView, "views"),
        (AblationView, "head_effects"),
        "interp.report.examples.extremes",
        "interp.report.contents.table_context",
        (Contents, "_profile"),
        "interp.report.page.facts",
    ],
    ids=str,
)
def test_a_failure_in_evidence_or_a_view_leaves_the_numbers_and_is_named(failing, addition_run, monkeypatch):
    words = ["ablate", addition_run, "--examples", 4, "--components", "dec.L0H0,dec.L0H1,dec.L0N3", "--out"]
    assert main([*words, "whole"]) == 0
    monkeypatch.setattr(*([failing] if isinstance(failing, str) else failing), broken)
    if failing == "interp.report.page.facts":  # the page as a whole
        monkeypatch.setattr(failing, lambda summary: broken() if summary else [])
    with pytest.warns(RuntimeWarning, match="Left out of the report"):
        assert main([*words, "out"]) == 0
    assert visible("out")["scores.csv"] == visible("whole")["scores.csv"]
    assert "ZeroDivisionError: on purpose" in Path("out/report.html").read_text()

    pd.testing.assert_frame_equal(*(hw.Scores.load(out).per_example for out in ("out", "whole")))

import gzip
import hashlib
import json
import math
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import command_lines
import corpora
import pandas as pd
import pytest
import sacrebleu
import torch

import tasks
from analyses.attention import attention
from analyses.studies.__main__ import main as studies
from analyses.studies.translation import mean_pooling
from interp import InputError
from interp.backends.build import build
from interp.backends.choice import choose_backend
from interp.models.sites import components
from interp.models.state import read_state
from interp.models.tokens import unpadded
from tasks import corpus
from tasks.__main__ import main
from tasks.bleu import bleu, perplexity, sentence_bleus
from tasks.training.evaluation import outputs

SHORT = {"steps": 70, "batch_size": 16, "warmup": 5, "eval_every": 70, "checkpoint_every": 0, "dropout": 0.05}
LANGUAGES = ("de", "en")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("translation")
    tasks.train("translation", out=folder, data=text, **SHORT)
    return folder


def test_a_run_translates_without_its_corpus(trained, tmp_path, capsys):
    moved = shutil.copytree(trained, tmp_path / "run")
    record = json.loads((moved / "run.json").read_text())
    record["task"]["settings"]["data"] = str(tmp_path / "gone")
    (moved / "run.json").write_text(json.dumps(record))
    assert main(["generate", moved, "Eine Frau putzt ein Fenster.", "--beam", "5"]) == 0
    assert capsys.readouterr().out == "a woman is cleaning a window.\n"
    assert main(["evaluate", moved]) == 2
    assert "--set data=FOLDER" in capsys.readouterr().err


def test_bleu_is_sacrebleus_against_the_raw_references(trained, text, tmp_path, capsys):
    other = shutil.copytree(text, tmp_path / "other")
    references = (other / "test.en").read_text().replace("hat", "Bonnet").splitlines()  # no word of the model's
    (other / "test.en").write_text("\n".join(references))
    main(["generate", trained, "--file", other / "test.de", "--beam", "5"])
    expected = sacrebleu.corpus_bleu(capsys.readouterr().out.splitlines(), [references], lowercase=True).score
    assert main(["evaluate", trained, "--set", "beam=5", f"data={other}", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["bleu"], found["examples"]) == (pytest.approx(expected), 20)
    assert 50 < expected < 99


def test_perplexity_is_plain_cross_entropy(trained):
    run, total, count = tasks.load(trained), 0.0, 0
    batch = run.task.data("test")
    for source, answer in zip(batch.source, map(unpadded, batch.answers), strict=True):
        logits = run.model(torch.tensor([unpadded(source)]), torch.tensor([[0, *answer[:-1]]]))[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    assert tasks.evaluate(run).perplexity == pytest.approx(math.exp(total / count), rel=1e-5)


def test_imposed_mean_pooling_is_the_mean_architecture_with_the_same_weights(trained):
    run = tasks.load(trained)
    batch, edit = run.task.data("test"), mean_pooling(components(run.spec.config, "q"))
    dot = choose_backend(run.model, batch)
    mean = choose_backend(build(replace(run.spec.config, cross_attention="mean"), read_state(run.model)), batch)
    assert perplexity(dot, batch, edit) == pytest.approx(perplexity(mean, batch), rel=1e-5)
    assert perplexity(dot, batch, edit) > 1.01 * perplexity(dot, batch)
    assert outputs(dot, run.task, batch, 3, edit) == outputs(mean, run.task, batch, 3)


def test_the_attention_command_translates_and_draws(trained, tmp_path):
    assert (
        command_lines.command("attention")(
            [str(trained), "--text", "Eine Frau putzt ein Fenster.", "--out", str(tmp_path)]
        )
        == 0
    )
    assert json.loads((tmp_path / "summary.json").read_text())["generated"] == ["a woman is cleaning a window."]
    view = attention(tasks.load(trained).model, "Eine Frau putzt ein Fenster.").views[2]
    panel = view.panels[0]
    assert (panel.cross, panel.keys[2], panel.queries[2:4]) == (True, "putzt", ["is", "cleaning"])
    assert panel.pattern.shape == (4, 8, 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.rstrip(),
        lambda data: data + b"\n\n",
    ],
)
def test_a_file_as_people_save_it_reads_the_same(change, text, tmp_path):
    other = shutil.copytree(text, tmp_path / "other")
    (other / "Train.DE.gz").write_bytes(gzip.compress(change((other / "train.de").read_bytes())))
    (other / "train.de").unlink()
    assert corpus.read_split(other, LANGUAGES, "train") == corpora.sentences()[40:]


def test_one_pair_of_files_is_split_disjointly(text, tmp_path):
    for language in LANGUAGES:
        shutil.copy(text / f"train.{language}", tmp_path / f"all.{language}")
    parts = [corpus.read_split(tmp_path, LANGUAGES, split) for split in ("train", "validation", "test")]
    assert all(parts)
    assert sorted(pair for part in parts for pair in part) == sorted(corpora.sentences()[40:])


def test_uneven_files_are_refused_with_both_counts(text, tmp_path, capsys):
    other = shutil.copytree(text, tmp_path / "other")
    (other / "train.en").write_text("One line.\nTwo lines.\n")
    assert main(["train", "translation", "--set", f"data={other}", "--out", tmp_path / "run"]) == 2
    assert "has 248 lines, but" in (message := capsys.readouterr().err) and "has 2\n" in message
    assert not (tmp_path / "run").exists()


@pytest.fixture
def server(text, tmp_path, monkeypatch):
    """Serves our own corpus in Multi30k's place, and lists what is asked for."""
    served, asked, digests = tmp_path / "served", [], {}
    served.mkdir()
    for path in text.iterdir():
        (served / f"{path.name}.gz").write_bytes(content := gzip.compress(path.read_bytes()))
        digests[f"{path.name}.gz"] = hashlib.sha256(content).hexdigest()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(corpus, "MULTI30K", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setattr(corpus, "MULTI30K_FILES", digests)
        monkeypatch.setenv("HEADWISE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served, asked
        http.shutdown()


def test_the_corpus_is_downloaded_once_and_again_if_damaged(server):
    _, asked = server
    assert "putzt" in tasks.train("translation", steps=0).task.tokens()
    assert len(asked) == 6
    (corpus.multi30k() / "val.en.gz").write_bytes(b"spoilt")
    assert corpus.read_split(corpus.multi30k(), LANGUAGES, "validation") == corpora.sentences()[:20]
    assert asked[6:] == ["/val.en.gz"]


def test_a_download_that_fails_or_differs_is_not_kept(server, tmp_path):
    served, _ = server
    (served / "val.de.gz").write_bytes(gzip.compress(b"other\n"))
    with pytest.raises(InputError, match="expected SHA-256"):
        corpus.multi30k()
    (served / "val.de.gz").unlink()
    with pytest.raises(InputError, match=r"cannot download .*404"):
        corpus.multi30k()
    assert not (tmp_path / "cache" / "multi30k" / "val.de.gz").exists()


def test_a_sweep_of_translations_reports_bleu(text, tmp_path):
    (tmp_path / "grid.toml").write_text(f"task = 'translation'\n[set]\ndata = '{text}'\nsteps = 2\nbatch_size = 4\n")
    assert main(["sweep", tmp_path / "grid.toml", "--workers", "0", "--out", tmp_path]) == 0
    expected = tasks.evaluate(tasks.load(tmp_path / "runs" / "seed-0")).bleu
    assert pd.read_csv(tmp_path / "cells.csv")["mean"][0] == pytest.approx(expected)


@pytest.mark.slow
def test_the_study_runs_on_a_tiny_corpus(text, tmp_path):
    settings = [f"data={text}", *(f"{key}={value}" for key, value in (SHORT | {"steps": 20}).items())]
    assert studies(["translation", "--quick", "--seeds", "1", "--set", *settings, "--out", str(tmp_path)]) == 0
    kinds, beams, pruned = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("kinds", "beams", "pruning-bleu"))
    assert pd.read_csv(tmp_path / "claims.csv").verdict.item() != "holds"
    assert kinds.attention.tolist() == ["dummy", "mean", "dot"]
    assert beams.beam.tolist() == [1, 5, 10, 20, 50]
    assert kinds["BLEU mean"][2] == pytest.approx(beams.BLEU[1])
    assert pruned.BLEU[0] == pytest.approx(beams.BLEU[0])
    assert studies(["translation", "--set", "attention=dot", "--out", str(tmp_path)]) == 2


@pytest.mark.parametrize(
    ("tokeniser", "reference", "output"),
    [
        ("zh", "一个女人正在擦窗户。", "一个 女人 正在 擦 桌子 。"),
        ("char", "女の人が窓を拭いています。", "女 の 人 が 机 を 拭い て い ます 。"),
        ("char", "여자가 창문을 닦고 있습니다.", "여자가 책상을 닦고 있습니다."),
        ("char", "ผู้หญิงกำลังเช็ดหน้าต่าง", "ผู้หญิง กำลัง เช็ด โต๊ะ"),
        ("13a", "A woman from 北京 is cleaning a window.", "a woman from 北京 is cleaning a table."),
    ],
)
def test_bleu_takes_the_tokeniser_for_the_targets_script(tokeniser, reference, output):
    expected = sacrebleu.corpus_bleu([output], [[reference]], lowercase=True, tokenize=tokeniser).score
    assert bleu([output], [reference]) == pytest.approx(expected) and 40 < expected < 90
    assert sentence_bleus([output], [reference]) == [pytest.approx(expected)]


def test_text_without_spaces_is_warned_of_and_a_changed_corpus_is_noticed(tmp_path):
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}.de").write_text("eine frau\nein mann\n" * 2)
        (tmp_path / f"{split}.ja").write_text("おんな\nおとこ\n" * 2, "utf-8")
    settings = {"data": tmp_path, "target": "ja", "steps": 0, "out": tmp_path / "run"}
    with pytest.warns(UserWarning, match="The ja text has no spaces"):
        tasks.train("translation", **settings)
        assert "counted in characters" in tasks.evaluate(tmp_path / "run").warnings[0]
        (tmp_path / "train.de").write_text("ein mann\neine frau\n" * 2)
        with pytest.raises(InputError, match="other data"):
            tasks.train("translation", **settings)

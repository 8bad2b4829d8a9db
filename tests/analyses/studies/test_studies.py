"""Each algorithmic study end to end at a tiny size, and its measurements against cases solved by hand."""

import json
import re
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch

import tasks
from analyses.studies import routes
from analyses.studies.__main__ import main
from analyses.studies.addition_carry import carry_pairs
from analyses.studies.addition_roles import carry_distances, role_routes
from analyses.studies.claims import HOLDS
from analyses.studies.induction import induction_routes
from analyses.studies.lab import Lab
from analyses.studies.max_digits import digit_routes
from analyses.studies.max_list import rising_share
from analyses.studies.sort import sort_routes
from tasks.addition import Addition
from tasks.induction import Induction
from tasks.is_sorted import IsSorted, Positions
from tasks.max_digits import MaxDigits
from tasks.registry import TASKS, task_class
from tasks.sort import Sort


@pytest.fixture
def quick(tmp_path):
    """quick(study, *arguments) gives each section's finding by title, and a reader of the study's tables."""

    def run(study, *arguments):
        assert main([study, "--quick", "--out", str(tmp_path), *arguments]) == 0
        page = (tmp_path / "report.html").read_text()
        for part in ("quick run", "<h3>Loss", "<h3>Sample predictions", "<h3>Errors"):
            assert part in page
        assert ("barely trained" in page) != any(word.startswith("steps=") for word in arguments)
        sections = json.loads((tmp_path / "summary.json").read_text())["sections"]
        findings = {title: section["finding"] for title, section in sections.items()}
        assert not re.search(r"\bnan\b|<NA>|\bNone\b", " ".join(findings.values()))
        if "--set" not in arguments and study != "memorize":  # no claim may hold of models that have learnt nothing
            assert "holds" not in sections["What the evidence supports"]["verdicts"].values()
        return findings, lambda name: pd.read_csv(tmp_path / f"{name}.csv")

    return run


def typed(task, *texts):
    return task.batch(np.array([task.encode(text) for text in texts]))


def cells(route):
    """The (query, key) pairs of the first row."""
    return {tuple(cell) for cell in route[0].nonzero().tolist()}


@pytest.mark.slow
def test_addition(quick):
    findings, table = quick("addition", "--seeds", "1")
    assert len(table("heads")) == 24 and len(table("digits-and-carries")) == (1 + 24) * 5 * 4
    digits = table("digits-and-carries").pivot(index=["ablated", "carry"], columns="digit", values="accuracy")
    assert digits["whole answer"].le(digits.min(axis=1)).all()
    assert table("roles").role.value_counts().tolist() == [16] * 5
    assert "Digit alignment: none" in findings["Roles"]
    assert table("attention-moved")["stack"].nunique() == 3
    assert table("pruning").removed.tolist() == list(range(1, 25))


def test_max_list(quick):
    _, table = quick("max-list", "--seeds", "1")
    accuracy = table("accuracy")
    assert accuracy.lists.unique().tolist() == ["length 2", "length 3", "length 4", "lengths 1 to 10"]
    assert table("gaps")[["examples", "wrong"]].sum().tolist() == accuracy[["examples", "wrong"]].sum().tolist()


@pytest.mark.slow
def test_max_list_at_one_length_learns_the_algorithm(quick, monkeypatch):
    monkeypatch.setattr(Lab, "examples", lambda lab, count: min(count, 500))  # 48 cannot show a share of 90%
    _, table = quick("max-list", "--seeds", "1", "--set", "length=3", "steps=500", "pool=16000", "eval_every=250")
    forced = table("forced").set_index("measure").share
    assert table("accuracy").lists.unique().tolist() == ["length 3"]
    assert set(table("claims").verdict) == {HOLDS} and table("claims").untrained.max() < 0.6
    assert table("circuits")["values copied"].item() > 60 and forced["attends to the largest"] > 0.9
    assert forced["right with even attention"] < 0.5


@pytest.mark.slow
def test_the_proof_is_in_the_summary_and_under_the_true_accuracy(quick, tmp_path):
    _, table = quick("max-list", "--seeds", "1", "--set", "norm=none", "length=2", "steps=600", "pool=8000")
    (row,) = table("certified").to_dict("records")
    assert json.loads((tmp_path / "summary.json").read_text())["certified"] == row["certified"]
    assert row["certified, untrained"] < 0.1 < 0.5 < row["certified"] <= row["accuracy"] and row["lists run"] == 64**2
    assert table("not-covered")["not covered"].sum() == row["lists not covered"]


def test_the_model_of_gross_et_al_has_no_norm_and_no_bias():
    run = tasks.train("max-list", norm="none", steps=5, pool=256, progress=False)
    assert {name.rpartition(".")[2][0] for name, weight in run._state.items() if weight.any()} == {"W"}


@pytest.mark.parametrize("name", TASKS)
def test_every_task_starts_from_random_weights(name):
    assert task_class(name).initialise is tasks.Task.initialise


def test_is_sorted_varies_the_positions_alone():
    forms = [IsSorted(scheme) for scheme in get_args(Positions)]
    shapes = {replace(form.config(), positional_embedding_type="", window_size=None) for form in forms}
    assert len(shapes) == len({form.recipe() for form in forms}) == 1


def test_a_swapped_carry_asks_for_the_digit_that_it_implies(addition_run):
    run = tasks.load(addition_run)
    for digit, unit in enumerate((1000, 100, 10)):
        pairs, _ = carry_pairs(run, "test", digit, 50)
        for row in range(len(pairs)):
            base, source = (list(map(int, run.task.show(x.inputs[row]).split("+"))) for x in (pairs.base, pairs.source))
            carry = sum(number % unit for number in source) // unit
            total = sum(number // unit for number in base) + carry
            assert total != sum(base) // unit and total // 10 == sum(base) // unit // 10
            assert pairs.base.answers[row].item() == total % 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "claim"),
    [
        ("addition", "one direction holds the carry into the tens"),
        ("max-list --set length=4", "the OV circuit copies the value attended to"),
        ("sort", "a head looks in the list for the value that is due"),
        ("induction", "induction attention depends on the previous-token heads of layer 0"),
        (
            "is-sorted --set positions=alibi",
            "attention with “alibi” reacts to a fall between neighbours",
        ),
    ],
)
def test_a_trained_model_supports_its_studys_claim(arguments, claim, tmp_path):
    assert main([*arguments.split(), "--seeds", "1", "--out", str(tmp_path)]) == 0
    assert pd.read_csv(tmp_path / "claims.csv").set_index("claim").verdict[claim] == HOLDS


@pytest.mark.slow
def test_max_digits(quick):
    findings, table = quick("max-digits")
    accuracy = table("accuracy")
    assert accuracy.groupby("model").size().to_dict() == {"1 layer of 1 head": 12, "2 layers of 2 heads": 12}
    assert len(table("routes")) == 5 * (4 + 1) and "best blind rule" in findings["Scored too early"]


@pytest.mark.slow
def test_is_sorted(quick):
    findings, table = quick("is-sorted", "--seeds", "1")
    assert (
        len(table("accuracy")) == 6 * 2 * 2
        and "64 with one-swap negatives, no scheme holds" in findings["Accuracy against length"]
    )
    failures = table("failures")
    assert (failures.answer != failures.output).all() and failures.confidence.between(0.5, 1).all()
    turned = table("positions")["degrees turned"]
    assert turned[:16].min() > 0.1 > turned[16:].max()
    assert table("attention").query("positions == 'local'").entropy.max() <= np.log(2)


def test_is_sorted_takes_a_scheme_and_test_settings(quick):
    findings, table = quick("is-sorted", "--set", "positions=alibi", "length=40", "negatives=one-swap")
    found = table("accuracy")[["positions", "negatives", "length"]].drop_duplicates().to_numpy().tolist()
    assert found == [["alibi", "one-swap", 16], ["alibi", "one-swap", 40]] and "Learned positions" not in findings


def test_memorize_learns_all_but_the_masked_characters(quick):
    _, table = quick("memorize", "--seeds", "1", "--set", "sentence=abcdefgh", "steps=40")
    generated = table("generated").fillna("").set_index(["form", "prompt"]).output
    assert generated["plain", ""] == "abcdefgh" != generated["masked", ""] and generated["masked", "abc"] == "defgh"
    unlearnt = table("characters").query("loss > 0.5")
    assert unlearnt[["form", "character"]].to_numpy().tolist() == [["masked", letter] for letter in "abc"]


@pytest.mark.slow
def test_sort(quick):
    _, table = quick("sort", "--seeds", "1")
    assert len(table("ablation")) == 6 + 2 and table("routes").attention.between(0, 1).all()


@pytest.mark.slow
def test_induction(quick):
    findings, table = quick("induction")
    assert table("formation").groupby("seed").step.unique().map(list).tolist() == [[0, 6, 12]] * 2
    assert findings["When the heads form"].count("at no step") == 3
    assert findings["Where the heads look"].count("followed by no head") == 2


@pytest.mark.parametrize(("study", "setting"), [("memorize", "masked=true"), ("max-digits", "scored=before")])
def test_a_study_refuses_a_setting_that_it_varies(study, setting, tmp_path, capsys):
    assert main([study, "--quick", "--out", str(tmp_path), "--set", setting]) == 2
    assert "varies" in capsys.readouterr().err


@pytest.mark.parametrize(("study", "flag"), [("sort", "--workers"), ("attention-constructions", "--seeds")])
def test_a_flag_that_would_do_nothing_is_refused(study, flag, tmp_path, capsys):
    assert main([study, "--quick", "--out", str(tmp_path), flag, "2"]) == 2
    assert f"{flag} has no effect" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.lens
def test_a_cut_equals_masking_the_scores_in_the_models_own_forward_pass():
    run = tasks.train("max-digits", steps=3, pool=64, progress=False)
    batch, heads = run.task.data("test", 16), routes.heads_of(run)
    route = digit_routes(batch)["compare"]
    ours = routes.logits_of(run, batch, routes.cut({heads[1]: route, heads[2]: route}))

    def masking(head):
        def hook(pattern, hook):
            pattern = pattern.clone()
            pattern[:, head] = pattern[:, head].log().masked_fill(route, -torch.inf).softmax(2)
            return pattern

        return hook

    hooks = [("blocks.0.attn.hook_pattern", masking(1)), ("blocks.1.attn.hook_pattern", masking(0))]
    tokens = torch.cat([batch.prompts, batch.answers[:, :-1]], 1)
    torch.testing.assert_close(ours, run.model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -5:], atol=1e-4, rtol=0)
    assert (ours - routes.logits_of(run, batch)).abs().max() > 0.01


def test_logits_of_answers_that_differ_in_length_between_chunks():
    run = tasks.train("sort", steps=2, pool=64, progress=False)
    batch = run.task.data("test", 1000)
    short = int((batch.answers >= 0).sum(1).argmin())
    alone = routes.logits_of(run, batch[short])[0]
    torch.testing.assert_close(routes.logits_of(run, batch)[short, : len(alone)], alone, atol=1e-4, rtol=0)


def test_attention_along_a_route_counts_only_the_queries_that_have_it():
    head = routes.Component(routes.Site("z", 0), 0)
    pattern = torch.tensor([[1, 0, 0], [0.2, 0.8, 0], [0.1, 0.6, 0.3]])[None, :, None]
    previous = torch.ones(2).diag(-1).bool()[None]
    assert routes.attention_along({head.site: pattern}, [head], previous).mean == pytest.approx((0.2 + 0.6) / 2)
    assert routes.even_share(previous, causal=True).mean == pytest.approx((1 / 2 + 1 / 3) / 2)
    assert routes.even_share(previous, causal=False).mean == pytest.approx(1 / 3)


def test_the_routes_of_a_sum():
    batch = typed(Addition(), "157+246")  # only the tens sum to 9
    assert {role: cells(route) for role, route in role_routes(batch, "cross").items()} == {
        "digit alignment": {(1, 0), (1, 4), (2, 1), (2, 5), (3, 2), (3, 6)},
        "operator": {(0, 3), (1, 3), (2, 3), (3, 3)},
        "carry detection": {(0, 0), (0, 4), (1, 1), (1, 5), (2, 2), (2, 6)},
        "carry propagation": {(1, 2), (1, 6)},
    }
    encoder = role_routes(batch, "enc")
    assert cells(encoder["digit alignment"]) == {(0, 4), (1, 5), (2, 6), (4, 0), (5, 1), (6, 2)}
    assert cells(encoder["carry propagation"]) == {(0, 2), (0, 6), (4, 2), (4, 6)}


def test_a_distant_carry_passes_through_columns_that_sum_to_nine():
    pairs = Addition().pairs("test", 500)
    distances = carry_distances(pairs).tolist()
    for digits, prompt, distance in zip(pairs.inputs.tolist(), pairs.prompts, distances, strict=True):
        first = int((prompt >= 0).sum()) - 1  # the column right of the scored digit
        assert all(digits[column] + digits[column + 4] == 9 for column in range(first, first + distance - 1))
    assert {1, 2} <= set(distances) <= {1, 2, 3}


def test_the_routes_of_two_numbers():
    found = digit_routes(typed(MaxDigits(), "12345 12399"))  # <start>12345,12399=1239
    assert {name: cells(route) for name, route in found.items()} == {
        "first number": {(12, 1), (13, 2), (14, 3), (15, 4), (16, 5)},
        "second number": {(12, 7), (13, 8), (14, 9), (15, 10), (16, 11)},
        "compare": {(15, 4), (15, 10)},
        "recall": {(16, 15)},
        "copy": {(16, 11)},
    }


def test_the_routes_of_a_list_to_sort():
    assert {name: cells(route) for name, route in sort_routes(typed(Sort(), "5 2 5")).items()} == {  # 5 2 5 = 2 5 5
        "next value": {(3, 1), (4, 0), (4, 2), (5, 0), (5, 2)},
        "value just written": {(4, 1), (5, 0), (5, 2), (6, 0), (6, 2)},
        "repeats written": {(6, 5)},
    }


def test_induction_leads_to_the_token_that_is_due():
    batch = typed(Induction(), "7 3 9 3")  # <start> 7 3 9 3 9 3 9 3 9
    assert {cell for cell in cells(induction_routes(batch)["induction"]) if cell[0] <= 6} == {
        (4, 3), (5, 4), (6, 3), (6, 5)
    }  # fmt: skip


def test_scores_rise_only_where_a_key_could_be_largest():
    keys = torch.arange(64.0)
    assert rising_share((keys - keys[:, None]).abs()) == 1 and rising_share(-keys.expand(64, 64)) == 0

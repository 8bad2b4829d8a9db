"""Heads' results, `Set`, `prob`, and patching between prompts of unequal length, against plain torch hooks."""

import json

import command_lines
import families
import numpy as np
import pandas as pd
import pytest
import torch
import zoo
import zoo_table
from models import random_model

import headwise as hw
from interp.backends.choice import choose_backend
from interp.edits.positions import as_indices
from interp.measure.interchange import Pairs
from interp.measure.metrics import LOGIT_DIFF
from interp.measure.places import Place
from interp.measure.sweep import sweep
from interp.models.describe import describe
from interp.models.sites import parse
from interp.models.tokens import unpadded

PAIRS = [
    {"clean": "Then Mary and John went to", "corrupt": "Then Paul went to", "who": "Mary and John", "answer": "the"},
    {"clean": "Then Anna went to", "corrupt": "Then Paul and Mark went to", "who": "Anna", "answer": "a store"},
    {"clean": "Then Anna went to", "corrupt": "Then Mark went to", "who": "Anna", "answer": "school"},
]
CORRUPT_WHO = ["Paul", "Paul and Mark", "Mark"]


def tiny(name):
    kind, switches, _ = zoo_table.TABLE[name]
    return zoo.original(zoo.config(kind, **switches))


@pytest.mark.lens
def test_a_result_is_the_heads_output_through_its_own_part_of_the_projection():
    original = tiny("llama-tied-llama3")
    projection = zoo.Reference(original).heads(1)
    seen = []
    with projection.register_forward_pre_hook(lambda _, z: seen.append(z[0][0])), torch.no_grad():
        original(torch.tensor(zoo_table.CLEAN[:1]))
    expected = seen[0][:, zoo.HEAD_1] @ projection.weight[:, zoo.HEAD_1].T
    data = hw.Batch.from_tokens(zoo_table.CLEAN, 5)
    for executor in ("engine", "hooks"):
        found = hw.activations(original, data, "L1H1.result,L1.result", executor=executor)
        assert torch.allclose(found["L1H1.result"][0, :5], expected, atol=1e-5)
        assert not found["L1H1.result"][0, 5:].any()
        assert torch.allclose(found["L1.result"][:, :, 1], found["L1H1.result"], atol=1e-6)
    with pytest.raises(hw.InputError, match="read by activations"):
        hw.measure(original, data, hw.Edit("L1H1.result", hw.Zero()))


def test_results_add_up_to_what_attention_writes_through_a_later_norm():
    data = hw.Batch.from_tokens(zoo_table.CLEAN, 5)
    found = hw.activations(tiny("gemma2-capped"), data, "L1.result,L1.resid_pre,L1.resid_mid", positions="last")
    assert torch.allclose(found["L1.result"].sum(1), found["L1.resid_mid"] - found["L1.resid_pre"], atol=1e-4)
    with pytest.raises(hw.InputError, match="cannot be worked out"):
        hw.activations(tiny("granite-scaled-stream"), data, "L1H1.result")


def test_prob_is_that_of_the_whole_answer_and_set_to_its_own_value_changes_nothing(family):
    found = family("llama")
    data = hw.read_prompts(PAIRS, found.model, unequal="keep")
    own = hw.activations(found.model, data, "L0H1", positions="last")["L0H1"]
    vectors = {"own": hw.Set(own), "zeros": hw.Set(own[0] * 0), "zero": hw.Zero()}
    edits = {name: hw.Edit("L0H1", operation, "last") for name, operation in vectors.items()}
    effects = hw.measure(found.model, data, edits, metric="prob").effects
    assert np.allclose(np.log(effects.baseline), families.logprobs(found.original, data), atol=1e-4)
    assert np.allclose(effects.values[0] / effects.baseline, 0, atol=1e-4)
    assert effects.values[1].all() and np.allclose(effects.values[1] / effects.values[2], 1)


def plain_patch(original, target, source, answer, places):
    """The answer's log-probability after `target`, with layer 0's output at one place taken from `source`."""
    block = zoo.Reference(original).blocks[0]
    kept = []

    def swap(_, __, output):
        stream = output[0] if isinstance(output, tuple) else output
        if kept:
            stream[0, places[0]] = kept[0]
        kept.append(stream[0, places[1] if not kept else 0].clone())

    with block.register_forward_hook(swap), torch.no_grad():
        original(torch.tensor([source]))
        logits = original(torch.tensor([target + answer])).logits[0, len(target) - 1 : -1]
    return float(logits.log_softmax(1)[range(len(answer)), answer].sum())


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_patching_between_unequal_prompts_equals_plain_hooks(family, executor, direction):
    found = family("llama")
    data = hw.read_prompts(PAIRS, found.model, unequal="keep")
    options = {"direction": direction, "executor": executor, "by_position": True, "components": "L0.resid_post"}
    table = hw.patch(found.model, data, positions="who:first,who:last,last", **options).to_frame()
    start = len(data.codec.encode("Then"))
    for patched, place in zip(
        table.patched, (lambda _: start, lambda size: size - 3, lambda size: size - 1), strict=True
    ):
        expected = []
        for clean, corrupt, answer in zip(data.prompts, data.corrupt, data.answers, strict=True):
            rows = [unpadded(clean), unpadded(corrupt)][:: -1 if direction == "denoise" else 1]
            expected.append(plain_patch(found.original, *rows, unpadded(answer), [place(len(row)) for row in rows]))
        assert patched == pytest.approx(np.mean(expected), abs=1e-4)


@pytest.mark.parametrize(("position", "place"), [("last", -1), ("who:last", -3)])
def test_steering_between_unequal_prompts_equals_plain_hooks(family, position, place):
    found = family("llama")
    rows = [row | {"answer": "the", "wrong": "a"} for row in PAIRS]
    data = hw.read_prompts(rows, found.model, unequal="keep")
    others = hw.read_prompts(
        [{k: v.replace("Then", "When") for k, v in row.items()} for row in rows], found.model, unequal="keep"
    )
    scores = hw.steer(found.model, data, validation=others, components="L0.resid_post", positions=position)

    @torch.no_grad()
    def run(prompt, added=0):
        """Layer 0's output at the place, and the logit difference."""
        seen = []

        def add(_, __, stream):
            stream[0, place] += added
            seen.append(stream[0, place].clone())

        with found.original.model.layers[0].register_forward_hook(add):
            logits = found.original(torch.tensor([unpadded(prompt)])).logits[0, -1]
        return seen[0], float(logits[data.answers[0, 0]] - logits[data.wrong[0, 0]])

    def differences(batch):
        return torch.stack([run(a)[0] - run(b)[0] for a, b in zip(batch.prompts, batch.corrupt, strict=True)])

    vector = differences(others).mean(0)
    torch.testing.assert_close(scores.directions["L0.resid_post"], vector, atol=1e-4, rtol=0)
    steered = scores.tables["strengths"].query("strength == 2")
    expected = np.mean([run(prompt, 2 * vector)[1] for prompt in data.corrupt])
    assert np.average(steered.value, weights=steered.examples) == pytest.approx(expected, abs=1e-4)

    pairs = Pairs.of(data)
    swap = pairs.swap(Place(parse("L0.resid_post", describe(found.model))[0], as_indices(position)[0]), vector[None])
    swapped = sweep(choose_backend(found.model, data), pairs.base, [swap], [LOGIT_DIFF]).edited[0, 0]
    moves = (differences(data) @ vector / vector.square().sum())[:, None] * vector
    assert swapped.tolist() == pytest.approx(
        [run(*pair)[1] for pair in zip(data.corrupt, moves, strict=True)], abs=1e-4
    )


def test_a_name_is_found_in_a_corrupt_prompt_or_refused(family):
    model = family("llama").model

    def tokens_at(rows, name):
        corrupt = hw.read_prompts(rows, model, unequal="keep").corrupted()
        spans = corrupt.described.span(name).tolist()
        return [
            corrupt.codec.decode(unpadded(row)[slice(*at)]).strip()
            for row, at in zip(corrupt.prompts, spans, strict=True)
        ]

    assert tokens_at(PAIRS, "who") == CORRUPT_WHO
    assert tokens_at(PAIRS, "who+1") == tokens_at([row | {"verb": "went"} for row in PAIRS], "verb") == ["went"] * 3
    elsewhere_too = [PAIRS[0] | {"corrupt": "Then Paul gave to"}]
    with pytest.raises(hw.InputError, match=r"in row 1.*column corrupt_who"):
        tokens_at(elsewhere_too, "who:last")
    assert tokens_at([elsewhere_too[0] | {"corrupt_who": "Paul"}], "who:last") == ["Paul"]


def test_padding_is_never_seen_where_corrupt_prompts_are_ragged():
    model = random_model(attention_dir="bidirectional")
    corrupt = [[1, 5], [4, 4, 2, 6, 3], [7, 2, 3]]
    data = hw.Batch.from_tokens([[1, 2, 3], [4, 2, 3], [5, 5, 3]], 1, corrupt=corrupt, unequal="keep")
    alone = [float(model(torch.tensor([row]))[0, -1].log_softmax(0)[1].detach()) for row in corrupt]
    scores = hw.patch(model, data, positions="last", executor="hooks")
    assert scores.summary["corrupt"] == pytest.approx(np.mean(alone), abs=1e-5)


def test_what_needs_equal_lengths_refuses_and_the_command_keeps_them(family, tmp_path, capsys):
    found = family("llama")
    data = hw.read_prompts(PAIRS, found.model, unequal="keep")
    for positions, message in ((None, "from the end"), ([1, -1], "from the end"), (-7, "no position -7")):
        with pytest.raises(hw.InputError, match=message):
            hw.patch(found.model, data, positions=positions)
    with pytest.raises(hw.InputError, match="from the end"):
        hw.steer(found.model, data, positions=1)
    with pytest.raises(hw.InputError, match="same number of tokens"):
        hw.find_circuit(found.model, data)
    pd.DataFrame(PAIRS).to_csv(tmp_path / "pairs.csv", index=False)
    words = [found.folder, "--data", tmp_path / "pairs.csv", "--positions", "last", "--out", tmp_path / "out"]
    assert command_lines.run("patch", *words) == 2 and "--keep-unequal" in capsys.readouterr().err
    assert command_lines.run("patch", *words, "--keep-unequal") == 0
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["examples"] == 3

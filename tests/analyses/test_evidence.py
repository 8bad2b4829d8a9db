"""What a report shows of the model comes from the analysis's own runs, and is what runs of its own would give."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from models import random_batch, random_model

import headwise as hw
from analyses.ablate import predictions
from analyses.common import neuron_evidence
from interp.backends import backend
from interp.backends.choice import choose_backend
from interp.backends.engine import attention, forward
from interp.edits.edit import BoundEdit
from interp.edits.operations import Zero
from interp.measure.generation import generate
from interp.measure.notes import NeuronActivations
from interp.models.describe import describe
from interp.models.sites import parse
from interp.models.tokens import lengths, unpadded


def counting_passes():
    return mock.patch.object(forward, "hidden", wraps=forward.hidden)


def checked(answer=1, **fields):
    model = random_model(**fields)
    batch = random_batch(describe(model), answer=answer)
    choose_backend(model, batch, "engine")
    return model, batch


@pytest.mark.parametrize("metric", ["logit_diff", "logprob"])
@pytest.mark.parametrize("answer", [1, 3])
def test_an_ablation_runs_the_examples_once_with_all_its_evidence(answer, metric):
    model, batch = checked(answer)
    with counting_passes() as passes:
        scores = hw.ablate(model, batch, components="L0H1,L1H0,L0N3", method="zero", metric=metric)
    assert passes.call_count == 1
    shown = scores._presenter
    assert shown.panels and shown.top_heads and len(shown.predictions) == 6 and len(scores.tables["top-examples"])


@pytest.mark.parametrize("fields", [{}, {"architecture": "encoder-decoder"}, {"attention_dir": "bidirectional"}])
@pytest.mark.parametrize("analysis", [hw.patch, hw.ablate, hw.attribute])
def test_noted_attention_is_that_of_hooks(analysis, fields, monkeypatch):
    model, batch = checked(**fields)
    monkeypatch.setattr(backend, "CACHE_FLOATS", 4000)
    ours, theirs = (analysis(model, batch, executor=name)._presenter.panels for name in ("engine", "hooks"))
    assert len(ours) == len(theirs) >= 3
    by_head = [
        {
            (panel.example, head): pattern
            for panel in panels
            for head, pattern in zip(panel.heads, panel.pattern, strict=True)
        }
        for panels in (ours, theirs)
    ]
    torch.testing.assert_close(*by_head, atol=1e-5, rtol=0)


@pytest.mark.parametrize("metric", ["logit_diff", "logprob"])
@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("answer", [1, 4])
def test_predictions_are_what_the_model_generates_as_far_as_they_go(answer, executor, metric):
    model, batch = checked(answer)
    hooks = choose_backend(model, batch, "hooks")
    answers = generate(hooks, batch, lengths(batch.answers))
    answers[0, 0] = (answers[0, 0] + 1) % 11
    batch = hw.Batch.from_tokens(
        [unpadded(row) for row in batch.prompts],
        [unpadded(row) for row in answers],
        wrong=[[(token + 1) % 11 for token in unpadded(row)] for row in answers],
    )
    scores = hw.ablate(model, batch, components="L0.mlp", method="zero", metric=metric, executor=executor)
    table = scores._presenter.predictions.sort_values("row")
    for column, edits in (("before", []), ("after", [BoundEdit(parse("L0.mlp", hooks.config), Zero())])):
        written = generate(hooks, batch, lengths(batch.answers), edits)
        for text, own, right in zip(table[column], map(unpadded, written), map(unpadded, answers), strict=True):
            known = next((at + 1 for at in range(len(own)) if own[at] != right[at]), len(own))
            assert text == batch.codec.decode(own[:known]) + "\u2026" * (known < len(own))
    assert (table.before != table.after).any()


def test_a_large_call_shows_whole_generations(monkeypatch):
    model, batch = checked(4)
    monkeypatch.setattr(predictions, "_SHARE", 1e6)
    table = hw.ablate(model, batch, components="L0H0")._presenter.predictions.sort_values("row")
    written = generate(choose_backend(model, batch, "hooks"), batch, lengths(batch.answers))
    assert list(table.before) == [batch.codec.decode(unpadded(row)) for row in written]


@pytest.mark.parametrize("analysis", [hw.patch, hw.ablate])
@pytest.mark.parametrize("answer", [1, 3])
def test_noted_neurons_give_the_tables_of_a_pass_of_their_own(analysis, answer, monkeypatch):
    model, batch = checked(answer)
    noted = analysis(model, batch, components="L0N3,L1N2,L1N7").tables["top-examples"]
    monkeypatch.setattr(neuron_evidence.NeuronActivations, "of", lambda *_: NeuronActivations([]))
    monkeypatch.setattr("analyses.common.unit_evidence._HELD_FLOATS", 0)
    expected = analysis(model, batch, components="L0N3,L1N2,L1N7").tables["top-examples"]
    pd.testing.assert_frame_equal(noted, expected, atol=1e-5)


def test_no_pattern_is_made_for_a_head_that_nobody_asked_for():
    model, batch = checked(n_heads=4, n_key_value_heads=2)
    expected = hw.attention_patterns(model, batch, executor="hooks")["L1H2"]
    with mock.patch.object(attention, "_pattern", wraps=attention._pattern) as made:
        found = hw.attention_patterns(model, batch, heads="L1H2")["L1H2"]
    assert [call.args[2].shape[1] for call in made.call_args_list] == [1]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("executor", ["engine", "hooks"])
@pytest.mark.parametrize("fields", [{}, {"architecture": "encoder-decoder", "positional_embedding_type": "alibi"}])
def test_attention_scores_and_means_are_the_same_a_query_at_a_time(fields, executor, monkeypatch):
    model, batch = checked(2, **fields)
    expected = hw.attention(model, batch, executor="hooks")
    monkeypatch.setattr("interp.measure.patterns._WEIGHTS_AT_ONCE", 1)
    found = hw.attention(model, batch, executor=executor)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), atol=1e-4)
    ours, theirs = ([panel.pattern for panel in each._presenter.patterns.panels] for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_patching_few_edits_runs_each_chunk_once_and_still_refuses_no_gap(monkeypatch):
    model, batch = checked()
    expected = hw.patch(model, batch).effects.values
    monkeypatch.setattr(backend, "CACHE_FLOATS", 1)
    with counting_passes() as passes:
        assert np.allclose(hw.patch(model, batch).effects.values, expected, rtol=1e-3)
    assert passes.call_count <= len(batch) + 1
    with pytest.raises(hw.InputError, match="nothing to measure against"):
        hw.patch(model, batch, metric=lambda logits, batch: logits[:, 0, 0] * 0 + 1)


def test_seconds_count_the_evidence_too(monkeypatch):
    model, batch = checked()
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("analyses.ablate.compute.head_panels", lambda *_: clock.__setitem__(0, 7.0) or ())
    assert hw.ablate(model, batch).summary["seconds"] == 7

import math

import pytest
import torch
from models import SMALL, random_batch, random_model, random_state

import headwise as hw
from analyses.attention import attention, attention_patterns
from interp import Batch, Config, InputError
from interp.backends.build import build
from interp.models.describe import describe
from interp.models.tokens import unpadded
from interp.report.views import Attention


def test_scores_of_uniform_attention_on_paper():
    config = Config(**SMALL)
    state = {name: tensor * ("_Q" not in name) for name, tensor in random_state(config).items()}
    batch = Batch.from_tokens([[5, 6, 7, 5, 6]], [7])
    row = attention(build(config, state), batch, tokens={"seven": [7]}).to_frame().iloc[0]
    assert row.previous == pytest.approx((1 / 2 + 1 / 3 + 1 / 4 + 1 / 5) / 4)
    assert row.duplicate == row.induction == pytest.approx((1 / 4 + 1 / 5) / 2)
    assert row.diagonal == pytest.approx(sum(1 / n for n in range(1, 6)) / 5)
    assert row.entropy == pytest.approx(math.log(120) / 5)
    assert row.effect == row.seven == pytest.approx((1 / 3 + 1 / 4 + 1 / 5) / 3)


@pytest.mark.lens
def test_scores_read_the_right_cells_of_the_models_own_pattern():
    model, tokens = random_model(), torch.tensor([[1, 2, 3, 4, 1, 2, 3]])
    pattern = model.run_with_cache(tokens)[1]["blocks.1.attn.hook_pattern"][0, 1]
    row = attention(model, Batch.from_tokens(tokens, [4])).to_frame().set_index("component").loc["L1H1"]
    assert row.previous == pytest.approx(pattern.diagonal(-1).mean().item(), abs=1e-6)
    assert row.duplicate == pytest.approx(pattern.diagonal(-4).mean().item(), abs=1e-6)
    assert row.induction == pytest.approx(pattern.diagonal(-3)[1:].mean().item(), abs=1e-6)


@pytest.mark.parametrize("fields", [{}, {"attention_dir": "bidirectional"}, {"architecture": "encoder-decoder"}])
def test_a_rows_pattern_ignores_its_batch(fields):
    model = random_model(**fields)
    batch = random_batch(describe(model))
    together = attention_patterns(model, batch)
    for row in range(len(batch)):
        for head, (alone,) in attention_patterns(model, batch[row], executor="hooks").items():
            torch.testing.assert_close(together[head][row, : len(alone), : alone.shape[1]], alone, atol=1e-5, rtol=0)
            assert together[head][row].sum() == pytest.approx(len(alone), abs=1e-4)


def test_the_mean_panel_is_the_mean_of_the_patterns():
    model = random_model()
    batch = random_batch(describe(model), ragged=False)
    (view,) = (view for view in attention(model, batch).views if isinstance(view, Attention))
    assert view.panels[-1].example.startswith("mean of 6")
    expected = attention_patterns(model, batch)["L1H1"].mean(0)
    torch.testing.assert_close(torch.from_numpy(view.panels[-1].pattern[1]), expected)


def test_text_is_continued_greedily():
    model, tokens = random_model(), [3, 1, 4]
    for _ in range(4):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    assert attention(model, "3 1 4", max_tokens=4).summary["generated"] == [" ".join(map(str, tokens[3:]))]


def test_a_class_with_no_token_in_the_examples_is_refused():
    model = random_model()
    batch = random_batch(describe(model))
    assert 99 not in unpadded(batch.prompts.flatten())
    with pytest.raises(InputError, match="no token of the class 'x'"):
        attention(model, batch, tokens={"x": [99]})


def test_a_head_that_the_score_does_not_apply_to_keeps_its_row(addition_run):
    run = hw.load(addition_run)
    table = hw.attention(run.model, run.task.data("test", 8), score="previous").to_frame().set_index("component")
    cross = table[table.index.str.startswith("cross.")]
    assert len(table) == 24
    assert cross[["effect", "low", "high"]].isna().all(axis=None)
    assert cross.entropy.notna().all()
    assert table.effect.count() == 24 - len(cross)


@pytest.mark.lens
def test_attention_to_a_named_span_is_read_from_the_positions_that_predict_the_answer(family):
    model = family("gpt2").model
    rows = [
        {"clean": "When Tom and Sam went to", "answer": "the park", "evidence": "Tom and Sam"},
        {"clean": "Once Kate went", "answer": "to", "evidence": "Kate"},
    ]
    data = hw.read_prompts(rows, model)
    writing = attention(model, data, keys=["evidence", 0], heads="L1H1")
    last = attention(model, data, keys="evidence", queries="last", heads="L1H1")
    assert writing.summary["score"] == "evidence" and "position 0" in writing.to_frame()
    for number, row in enumerate(rows):
        before = row["clean"].partition(" " + row["evidence"])[0]
        start, stop, end = (model.to_tokens(x).shape[1] for x in (before, f"{before} {row['evidence']}", row["clean"]))
        tokens = model.to_tokens(f"{row['clean']} {row['answer']}")[:, :-1]
        pattern = model.run_with_cache(tokens)[1]["blocks.1.attn.hook_pattern"][0, 1, end - 1 :, start:stop].sum(1)
        assert writing.per_example.effect[number] == pytest.approx(float(pattern.mean()), abs=1e-5)
        assert last.per_example.effect[number] == pytest.approx(float(pattern[0]), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": "last"}, "name the keys"),
        ({"keys": "evidence"}, "no 'evidence'"),
        ({"keys": -1, "queries": 0}, "no token"),
    ],
)
def test_keys_that_cannot_be_scored_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        attention(random_model(), Batch.from_tokens([[5, 6, 7]], [7]), **options)

"""One kind of mean, whatever the lengths. Expected values are averaged by hand from the model's own activations."""

import plain_hooks
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random_batch, random_model

import headwise as hw
from headwise import Batch, Edit, Mean
from interp.models.describe import describe


@pytest.fixture(scope="module")
def model():
    return random_model()


def prompts(rows, length, seed=0):
    return torch.randint(11, (rows, length), generator=torch.Generator().manual_seed(seed)).tolist()


def examples(rows, answers=None):
    return Batch.from_tokens(rows, answers or [3] * len(rows))


def own(model, batch, name):
    return hw.activations(model, batch, name)[name]


def replaced(model, batch, name, reference=None, positions=None):
    """What mean ablation puts in, as `[example, position, feature]`."""
    with hw.edited(model, Edit(name, Mean(reference or batch), positions)):
        return own(model, batch, name)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.expand_as(found), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["embed", "L1H0", "L0.mlp", "L1H1.pattern"])
def test_rows_of_one_length_get_the_plain_mean_by_position(model, name):
    batch = random_batch(describe(model), rows=7, ragged=False, answer=3)
    assert_close(replaced(model, batch, name), own(model, batch, name).mean(0))


@settings(max_examples=15)
@given(st.integers(2, 9), st.integers(2, 8), st.integers(1, 4), st.integers(0, 99))
def test_one_more_row_has_its_share_of_each_mean_and_no_more(model, rows, length, answer, seed):
    even, odd = prompts(rows, 5, seed), prompts(1, length, seed + 1)
    batch = examples(even)
    more = examples(even + odd, [[3]] * rows + [[3] * answer])
    before = replaced(model, batch, "L0.mlp")[0]
    after = replaced(model, batch, "L0.mlp", more)[0]
    added = (rows + 1) * after - rows * before
    tokens = own(model, more[rows], "L0.mlp")[0]
    assert (added >= tokens.amin(0) - 1e-4).all() and (added <= tokens.amax(0) + 1e-4).all()
    assert_close(added[0], tokens[0])
    assert_close(added[-1], tokens[length - 1])


def test_a_token_that_one_row_alone_has_is_not_its_own_mean(model):
    rows = [[first, *rest] for first, rest in enumerate(prompts(9, 3))] + [[9, *prompts(1, 6, 1)[0]]]
    batch = examples(rows, [[3]] * 9 + [[3, 4]])
    values = own(model, batch, "L0.mlp")
    averages = values[:9, 1:4].mean(1).sum(0)
    found = replaced(model, batch, "L0.mlp")[9]
    for position in (1, 2, 3, 7):
        assert_close(found[position], (values[9, position] + averages) / 10)


def test_the_first_token_enters_no_other_mean(model):
    batch = examples([[1], [2, 5], *prompts(3, 4), *prompts(3, 7)])
    expected = replaced(model, batch, "L1.mlp")

    def massive(value, hook):
        return torch.cat([value[:, :1] + 1000, value[:, 1:]], 1)

    with model.hooks([("blocks.1.hook_mlp_out", massive)]):
        assert_close(replaced(model, batch, "L1.mlp")[:, 1:], expected[:, 1:])


@pytest.mark.parametrize("name", ["L1H0", "L1H0.pattern"])
def test_an_opening_that_all_prompts_share_is_left_as_it_is(model, name):
    batch = examples([[1, 2, 3, 4, *row] for length in (2, 3, 5) for row in prompts(3, length, length)])
    assert_close(replaced(model, batch, name)[:, :4], own(model, batch, name)[:, :4])


@pytest.mark.parametrize("positions", [None, [-1], [2]])
def test_a_mean_pattern_sums_to_one_and_sees_no_later_token(model, positions):
    batch = random_batch(describe(model), rows=8, answer=3)
    found = replaced(model, batch, "L1H0.pattern", positions=positions)
    assert_close(found.sum(2), batch.feed(describe(model)).mask(False).float())
    assert not found.triu(1).any()


@pytest.mark.parametrize("positions", [None, [-1]])
def test_the_mean_of_a_previous_token_head_still_reads_the_previous_token(model, positions):
    batch = examples([[first, *row] for first, length in enumerate((3, 4, 6, 7)) for row in prompts(1, length)])

    def previous(pattern, hook):
        keys = (torch.arange(pattern.shape[2]) - 1).clamp(min=0)
        return torch.eye(pattern.shape[2])[keys].expand_as(pattern)

    with model.hooks([("blocks.0.attn.hook_pattern", previous)]):
        found = replaced(model, batch, "L0H0.pattern", positions=positions)
    for row, last in enumerate((3, 4, 6, 7)):
        assert float(found[row, last, last - 1]) == pytest.approx(1)


@pytest.mark.parametrize("name", ["enc.L0.mlp", "dec.L0.mlp", "cross.L1H0.v", "cross.L0H1.pattern", "enc.L0H0.pattern"])
def test_the_encoder_and_the_decoder_are_each_lined_up(name):
    model = random_model(architecture="encoder-decoder")
    batch = random_batch(describe(model), rows=4, answer=3)
    reference = random_batch(describe(model), rows=4, seed=1, answer=2)
    edit = Edit(name, Mean(reference))
    scores = hw.measure(model, batch, edit, metric="logprob")
    expected = plain_hooks.logprobs(model, batch, [edit]).mean()
    assert scores.baseline - scores[name] == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("name", ["L0.mlp", "L1H0.pattern"])
def test_neither_chunks_nor_order_nor_copies_change_a_mean(model, name, monkeypatch):
    batch = random_batch(describe(model), rows=9, answer=3)
    expected = replaced(model, batch, name)
    monkeypatch.setattr("interp.backends.backend.CACHE_FLOATS", 1)
    assert_close(replaced(model, batch, name, batch[[8, 3, 1, 0, 2, 7, 5, 6, 4] * 2]), expected)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("context", ["edited", "ablated"])
def test_generation_goes_on_past_the_reference(family, context, cache):
    model = family("gpt2").model
    reference = examples((torch.tensor(prompts(6, 4)) + 5).tolist(), [[7, 8]] * 6)
    values = own(model, reference, "L0.mlp").mean(0)
    average = values[1:].mean(0)
    expected = torch.stack([values[0], average, average, *values[1:], average, average])
    if context == "edited":
        ablation = hw.edited(model, Edit("L0.mlp", Mean(reference)))
    else:
        ablation = hw.ablated(model, "L0.mlp", reference=reference)
    seen = []
    record = Edit("L0.mlp", lambda x: seen.append(x) or x)
    with ablation, hw.edited(model, record):
        seen.clear()
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "use_past_kv_cache": cache}
        model.generate(torch.tensor(prompts(1, 6, 2)) + 5, max_new_tokens=4, **options)
    assert_close(torch.cat(seen[-4:]) if cache else seen[-1], expected)


def test_a_call_on_prompts_with_their_answers_is_lined_up_as_the_reference_is(model):
    reference = examples(prompts(6, 4), prompts(6, 3, 1))
    seen = []
    with hw.edited(model, Edit("L0.mlp", Mean(reference)), Edit("L0.mlp", lambda x: seen.append(x) or x)):
        model(torch.tensor(prompts(1, 6, 2)))
    assert_close(seen[-1], own(model, reference, "L0.mlp").mean(0))


@pytest.mark.parametrize("executor", ["engine", "hooks"])
def test_a_source_of_another_length_is_lined_up_in_the_same_way(model, executor):
    batch = examples([[1, 2, 3, 4, 5, 6], [1, 2, 7, 8]], [[3, 4]] * 2)
    source = batch[[1, 0]]
    edit = Edit("L0.mlp", hw.Resample(source))
    with hw.edited(model, edit):
        found = own(model, batch, "L0.mlp")
    theirs = own(model, source, "L0.mlp")
    assert_close(found[0], theirs[0, [0, 1, 2, 2, 2, 3, 4]])
    assert_close(found[1, :5], theirs[1, [0, 1, 4, 5, 6]])
    for each in (edit, Edit("L0H0.pattern", edit.operation), Edit("L0H0.pattern", edit.operation, [1, -1])):
        scores = hw.measure(model, batch, {"edit": each}, executor=executor)
        expected = plain_hooks.logprobs(model, batch, [each]).mean()
        assert scores.baseline - scores["edit"] == pytest.approx(float(expected), abs=1e-5)
    assert "another length" not in str(hw.measure(model, batch, edit).warnings)


@pytest.mark.slow
def test_one_longer_prompt_barely_moves_the_others_in_gpt2():
    gpt2 = hw.load_pretrained("gpt2")
    even = hw.load_dataset("ioi", gpt2)[:16]
    rows = even.prompts.tolist()
    longer = rows[0][:8] + gpt2.tokenizer.encode(" old", add_special_tokens=False) + rows[0][8:]
    with_first_again = even[[*range(16), 0]]
    data = Batch.from_tokens([*rows, longer], with_first_again.answers, wrong=with_first_again.wrong)
    alone = hw.ablate(gpt2, even, components="L0H1,L5H8")
    beside = hw.ablate(gpt2, data, components="L0H1,L5H8").per_example.query("example < 16")
    assert [alone["L0H1"], alone["L5H8"]] == pytest.approx([-0.0348, -0.0437], abs=1e-3)
    for head, effect in beside.groupby("component").effect.mean().items():
        assert effect == pytest.approx(alone[head], abs=0.02)

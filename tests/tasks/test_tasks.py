"""The algorithmic tasks against plain Python, which sees their inputs only as text."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import torch

import tasks
from interp.backends.engine import forward
from interp.data.ids import padded
from interp.errors import InputError
from interp.models.tokens import PAD, lengths, unpadded
from tasks.addition import Addition
from tasks.induction import Induction
from tasks.is_sorted import IsSorted
from tasks.max_digits import MaxDigits
from tasks.max_list import MaxList
from tasks.memorize import Memorize
from tasks.sort import Sort
from tasks.task import SPLITS
from tasks.training.loop import make_spec
from tasks.training.trainer import Trainer


def numbers(text):
    return [int(word) for word in text.replace("+", " ").split()]


def continued(values):
    values = list(values)
    for _ in range(6):
        values.append(values[values.index(values[-1]) + 1])
    return " ".join(map(str, values[-6:]))


PYTHON = {
    Addition: lambda values: f"{sum(values):04d}",
    MaxList: lambda values: str(max(values)),
    MaxDigits: lambda values: f"{max(values):05d}",
    Sort: lambda values: " ".join(map(str, sorted(values))),
    IsSorted: lambda values: "sorted" if values == sorted(values) else "unsorted",
    Induction: continued,
}
CASES = [
    Addition(),
    MaxList(),
    MaxList(2),
    MaxList(4, values="close"),
    MaxDigits(),
    MaxDigits(shared=4),
    Sort(),
    Sort(3),
    IsSorted(),
    IsSorted(length=256, negatives="one-swap"),
    Induction(),
]
every_task = pytest.mark.parametrize("task", CASES, ids=repr)


def shown(task, rows):
    return [task.show(unpadded(row)) for row in padded(rows)]


def python_answer(task, row):
    """As tokens."""
    (text,) = shown(task, [row])
    return task.encode_answer(text, PYTHON[type(task)](numbers(text)))


def untrained(task, **settings):
    return tasks.train(task, steps=1, pool=64, progress=False, **settings)


@every_task
@pytest.mark.parametrize("split", ["train", "test"])
def test_answers_agree_with_python(task, split):
    batch = task.data(split, 300)
    batch.check_fits(task.config())
    expected = [PYTHON[type(task)](numbers(text)) for text in shown(task, batch.inputs)]
    assert [task.decode(unpadded(row)) for row in batch.answers] == expected
    assert len(set(expected)) > 1


@every_task
def test_splits_are_disjoint_whatever_the_seeds(task):
    train, validation, test = (
        {tuple(row[row != PAD]) for row in task.data(split, count, seed).inputs.numpy()}
        for seed, (split, count) in enumerate(zip(SPLITS, (20_000, 2000, 2000), strict=True))
    )
    assert min(len(validation), len(test)) > 300
    assert not train & validation and not train & test and not validation & test


@pytest.mark.parametrize(
    ("trained", "tested"), [(MaxList(), MaxList(2, width=10)), (Sort(), Sort(2)), (MaxDigits(), MaxDigits(shared=5))]
)
def test_other_test_settings_reach_no_training_input(trained, tested):
    """These test inputs are so few that training holds many of their kind."""
    train = {tuple(row[row != PAD]) for row in trained.data("train", 50_000).inputs.numpy()}
    test = {tuple(row[row != PAD]) for row in tested.data("test", 5000).inputs.numpy()}
    alike = {tuple(row[row != PAD]) for row in tested.draw(5000, np.random.default_rng(0))}
    assert train & alike and not train & test


@every_task
def test_a_pair_is_scored_where_its_two_true_answers_part(task):
    pairs = task.pairs("test", 60)
    assert len(pairs) == 60 and torch.equal(lengths(pairs.inputs), lengths(pairs.corrupt))
    for prompt, clean, corrupt, answer, wrong in zip(
        *([unpadded(row) for row in rows] for rows in (pairs.prompts, pairs.inputs, pairs.corrupt)),
        pairs.answers.tolist(),
        pairs.wrong.tolist(),
        strict=True,
    ):
        asked = 1 if pairs.source is not None else len(prompt)
        if isinstance(task, Sort | MaxDigits):
            asked = prompt.index(task.tokens().index("=")) + 1
        given = prompt[asked:]
        questions = (clean, corrupt) if pairs.source is not None else (clean[:asked], corrupt[:asked])
        ours, theirs = (python_answer(task, question)[: len(given) + 1] for question in questions)
        assert (ours, theirs) == (given + answer, given + wrong) and answer != wrong


@every_task
def test_an_input_reads_back_from_its_own_text(task):
    inputs = task.data("test", 50).inputs
    assert [task.encode(text) for text in shown(task, inputs)] == [unpadded(row) for row in inputs]


@pytest.mark.parametrize(
    ("task", "typed", "answer"),
    [
        (Addition(), "491+112", "0603"),
        (Addition(), " 7 + 35 = ", "0042"),
        (Addition(), "999+999", "1998"),
        (MaxList(), "3 9 1", "9"),
        (MaxList(2), "[53, 54]", "54"),
        (MaxDigits(), "12345 12399", "12399"),
        (MaxDigits(), "603, 7", "00603"),
        (Sort(), "3 9 1 3", "1 3 3 9"),
        (IsSorted(), "3 9 1", "unsorted"),
        (IsSorted(), "1 3 3", "sorted"),
        (Induction(), "7 3 9 1 4 3", "9 1 4 3 9 1"),
        (Memorize("to be or not"), "", "to be or not"),
        (Memorize("to be or not"), "to ", "be or not"),
    ],
)
def test_text_goes_in_and_out_as_typed(task, typed, answer):
    tokens = unpadded(task.batch(np.array([task.encode(typed)])).answers[0])
    assert task.decode(tokens) == answer
    assert task.encode_answer(typed, answer) == tokens


@pytest.mark.parametrize(
    ("task", "typed", "message"),
    [
        (Addition(), "1000+1", "below 1000"),
        (Addition(), "4-2", "such as 491"),
        (MaxList(), "3 64", "0 to 63"),
        (MaxList(2), "1 2 3", "1 to 2 values"),
        (MaxDigits(), "123456 1", "0 to 99999"),
        (Sort(), "", "1 to 10 values"),
        (IsSorted(), "1 -2", "0 to 99"),
        (IsSorted(), "1 " * 257, "1 to 256 values"),
        (Induction(), "1 2 3", "must repeat"),
        (Memorize("to be"), "x", "not one of this model's characters"),
    ],
)
def test_bad_text_is_refused_by_name(task, typed, message):
    with pytest.raises(InputError, match=message):
        task.batch(np.array([task.encode(typed)]))


def test_every_sum_is_listed_once():
    inputs = np.concatenate(list(Addition().everything()))
    assert (inputs[:, 3] == 10).all()
    assert np.array_equal(np.delete(inputs, 3, 1) @ 10 ** np.arange(5, -1, -1), np.arange(1_000_000))


@pytest.mark.parametrize("task", [MaxList(2), MaxList(2, width=10), Sort(2)], ids=repr)
def test_every_short_list_is_listed_once(task):
    expected = [task.encode(f"{a} {b}") for a, b in product(range(64), repeat=2)]
    assert np.concatenate(list(task.everything())).tolist() == expected


def test_an_exhaustive_evaluation_counts_the_models_own_mistakes():
    run = tasks.train("max-list", length=2, steps=30, pool=2000, progress=False)
    lists = torch.cartesian_prod(torch.arange(64), torch.arange(64))
    result = tasks.evaluate(run, exhaustive=True)
    assert (result.examples, result.wrong) == (4096, int((run.model(lists)[:, -1].argmax(1) != lists.amax(1)).sum()))
    assert 0 < result.wrong < 4096


def test_carry_classes_follow_long_addition():
    task = Addition()
    inputs, expected = task.data("train", 3000).inputs, []
    for text in shown(task, inputs):
        carry, carried, passed = 0, 0, 0
        for a, b in zip(*(map(int, reversed(side)) for side in text.split("+")), strict=True):
            passed += carry and a + b == 9
            carry = (a + b + carry) // 10
            carried += carry
        expected.append(f"cascade {passed}" if passed else "simple" if carried else "none")
    assert task.slices(inputs.numpy())["carry"].tolist() == expected and len(set(expected)) == 4


@pytest.mark.parametrize(
    ("typed", "gap"), [("5 5 1", "0"), ("53 54", "1"), ("9 0 5", "3 to 4"), ("8", "5 to 8"), ("1 10", "9 or more")]
)
def test_the_gap_is_between_the_two_largest(typed, gap):
    assert MaxList().slices(np.array([MaxList().encode(typed)]))["gap"].tolist() == [gap]


@pytest.mark.parametrize("shared", range(5))
def test_numbers_share_exactly_the_digits_asked(shared):
    task = MaxDigits(shared=shared)
    for a, b in map(str.split, shown(task, task.data("test", 200).inputs)):
        assert a[:shared] == b[:shared] and a[shared] != b[shared]


def test_scored_too_early_the_prompt_lacks_the_second_number():
    early, usual = MaxDigits(scored="before").data("test", 50), MaxDigits().data("test", 50)
    assert torch.equal(early.prompts, usual.prompts[:, :7]) and torch.equal(early.answers, usual.answers)


@pytest.mark.parametrize("length", [None, 16, 256])
@pytest.mark.parametrize("negatives", ["shuffled", "one-swap"])
def test_sorted_and_unsorted_lists_are_balanced(length, negatives):
    task = IsSorted(length=length, negatives=negatives)
    lists = [numbers(text) for text in shown(task, task.data("test", 200).inputs)]
    assert {len(values) for values in lists} == ({length} if length else set(range(8, 17)))
    unsorted = [values for values in lists if values != sorted(values)]
    assert (len(lists), len(unsorted)) == (200, 100)
    misplaced = [[i for i, (a, b) in enumerate(zip(row, sorted(row), strict=True)) if a != b] for row in unsorted]
    one_swap = [[b - a for a, b in pairwise(places)] == [1] for places in misplaced]
    assert all(one_swap) if negatives == "one-swap" else sum(one_swap) < 5


def test_training_lists_are_short_whatever_the_test_length():
    assert set(lengths(IsSorted(length=256).data("train", 500).inputs).tolist()) == set(range(8, 17))


@pytest.mark.parametrize("positions", ["none", "sinusoidal", "learned", "alibi", "rotary", "local"])
def test_only_a_model_with_no_positions_is_blind_to_order(positions):
    model = untrained("is-sorted", positions=positions, attention="bidirectional").model
    lists = IsSorted(length=12).data("test", 20).inputs
    shuffled = lists[:, torch.randperm(12, generator=torch.Generator().manual_seed(0))]
    assert ((model(lists) - model(shuffled)).abs().max() < 1e-5) == (positions == "none")


def test_learned_positions_past_the_trained_ones_are_flagged():
    run = untrained("is-sorted", positions="learned")
    assert not tasks.evaluate(run, examples=10, length=16).warnings
    assert "training never used" in tasks.evaluate(run, examples=10, length=17).warnings[0]
    with pytest.warns(UserWarning, match="training never used"):
        tasks.generate(run, "1 " * 17)


@pytest.mark.parametrize("masked", [False, True])
def test_masked_characters_get_no_gradient(masked, monkeypatch):
    """The loss's gradient on what each position gives the unembedding; position 0 predicts the first character."""
    spec, seen, hidden = make_spec("memorize", 0, {"masked": masked, "sentence": "abcdefg"}), [], forward.hidden

    def watching(weights, feed, *_):
        def keep(site, value):
            if site.kind == "resid_post":
                value.register_hook(seen.append)
            return value

        return hidden(weights, feed, keep)

    monkeypatch.setattr(forward, "hidden", watching)
    Trainer(spec, torch.device("cpu")).advance()
    assert (seen[0][0].abs().sum(1) > 0).tolist() == [not masked] * 3 + [True] * 5


def test_a_sentence_is_learnt_and_generated():
    task = Memorize("to be or not to be")
    run = tasks.train(task, progress=False, eval_every=300)
    assert run.history.train_loss.iloc[-1] < 1e-4
    assert tasks.generate(run, ["", "to be or"]) == [task.sentence, " not to be"]
    assert task.decode(unpadded(replace(task, masked=True).data().answers[0])) == task.sentence[3:]

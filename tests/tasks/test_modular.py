import numpy as np
import pytest

from interp.errors import InputError
from interp.models.tokens import unpadded
from tasks.modular import SYMBOLS, Modular
from tasks.registry import configure
from tasks.task import SPLITS

PYTHON = {
    "add": lambda a, b, p: (a + b) % p,
    "sub": lambda a, b, p: (a - b) % p,
    "mul": lambda a, b, p: a * b % p,
    "div": lambda a, b, p: a * pow(b, -1, p) % p,
    "pow": pow,
    "poly": lambda a, b, p: (a**2 + a * b + b**2) % p,
}
FORMS = ["characters", "numbers"]


def as_text(task, rows):
    return [task.decode([token for token in row if token >= 0]) for row in rows.tolist()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("p", [7, 11, 101])
@pytest.mark.parametrize("op", PYTHON)
def test_the_whole_table_agrees_with_python(op, p, form):
    task = Modular(op, p, form=form)
    (inputs,) = task.everything()
    tokens = task.tokens()

    def written(rows):
        return ["".join(tokens[t] for t in row if t >= 0 and tokens[t][0] != "<") for row in rows.tolist()]

    assert dict(zip(written(inputs), written(task.solve(inputs)), strict=True)) == {
        f"{a}{SYMBOLS[op]}{b}=": str(PYTHON[op](a, b, p)) for a in range(p) for b in range(op == "div", p)
    }
    task.batch(inputs).check_fits(task.config())


@pytest.mark.parametrize("op", PYTHON)
def test_the_largest_prime_does_not_overflow(op):
    task = Modular(op, 1999)
    inputs = task.draw(200, np.random.default_rng(0))
    expected = [str(PYTHON[op](int(a), int(b), 1999)) for a, b in zip(*task.operands(inputs), strict=True)]
    assert as_text(task, task.solve(inputs)) == expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("typed", ["5-7=", " 5 - 07 ", "5-7"])
def test_text_goes_in_and_out_as_typed(typed, form):
    task = Modular("sub", form=form)
    batch = task.batch(np.array([task.encode(typed)]))
    assert (task.decode(unpadded(batch.prompts[0])), task.decode(unpadded(batch.answers[0]))) == ("5-7=", "95")
    assert task.encode_answer(typed, " 095") == unpadded(batch.answers[0])


def test_an_answer_in_characters_starts_at_one_position_and_has_an_end():
    batch = Modular("add", 113).data("test", 500)
    assert (batch.prompts >= 0).all()
    assert {batch.labels(row)[-1] for row in batch.answers} == {"<end>"}
    assert {len(unpadded(row)) for row in batch.answers} == {2, 3, 4}


@pytest.mark.parametrize(
    ("op", "p", "sizes"),
    [("add", 97, [4704, 2352, 2353]), ("sub", 113, [6384, 3192, 3193]), ("div", 97, [4656, 2328, 2328])],
)
def test_the_splits_partition_the_table_alike_for_every_seed_and_form(op, p, sizes):
    found = []
    for seed, form in enumerate(FORMS):
        task = Modular(op, p, form=form)
        splits = [task.data(split, 100_000, seed).prompts.numpy() for split in SPLITS]
        assert [len(inputs) for inputs in splits] == sizes
        assert [set(task.split_of(inputs)) for inputs in splits] == [{0}, {1}, {2}]
        assert task.recipe().pool == sizes[0]
        found.append([set(zip(*task.operands(inputs), strict=True)) for inputs in splits])
    assert found[0] == found[1]
    assert len(set.union(*found[0])) == sum(sizes)


def test_the_split_of_saved_runs_never_changes():
    order = np.random.RandomState(42).permutation(97 * 97)
    assert order[:3].tolist() == [1400, 2029, 8739]
    task = Modular()
    assert task.split_of(task.laid_out(order % 97, order // 97)).tolist() == [0] * 4704 + [1] * 2352 + [2] * 2353


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"op": "div", "p": "91"}, "prime modulus, but p=91 is 7 times 13"),
        ({"op": "div", "p": "49"}, "p=49"),
        ({"op": "mod"}, "op='mod'.*'add'"),
        ({"p": "1"}, "p must be 3 to 2000, not 1"),
        ({"p": "1000003"}, "not 1000003"),
        ({"layers": "0"}, "layers must be at least 1"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        configure("modular", settings)


def test_a_composite_modulus_serves_the_other_operations():
    task = Modular("mul", 100)
    assert as_text(task, task.solve(np.array([task.encode("25*99=")]))) == ["75"]


@pytest.mark.parametrize(
    ("text", "message"), [("5+7=", "as in 1/2="), ("97/1=", "below 97"), ("5/0=", "zero"), ("", "expected")]
)
def test_bad_prompts_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        Modular("div").encode(text)

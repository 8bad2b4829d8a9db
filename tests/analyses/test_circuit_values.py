import numpy as np
import pytest
import wired
from models import random_model
from scipy import stats

import headwise as hw
from headwise import Circuit, InputError

FIRST = Circuit(["embed->L0H1.v", "L0H1->L1H2.k", "L1H2->logits"])
SECOND = Circuit("l1h2 -> LOGITS, embed->L1H2.q")


def test_circuits_combine_as_sets_of_edges_however_they_are_spelt():
    assert (len(FIRST), len(SECOND), len(Circuit([]))) == (3, 2, 0) and not Circuit([])
    assert Circuit(["L1H2->logits"]) == FIRST & SECOND
    assert list(FIRST | SECOND) == [*FIRST.edges, "embed->L1H2.q"]
    assert list(FIRST - SECOND) == ["embed->L0H1.v", "L0H1->L1H2.k"]
    assert (Circuit("L9H6,L9H9") - Circuit("l9h9")).heads == ["L9H6"]


@pytest.mark.parametrize("names", ["L0H1,L1H2", "embed->L0H1,L0H1->L1H2,L1H2->logits"])
def test_the_edges_of_whole_heads_need_the_model(names):
    with pytest.raises(InputError, match="depends on the model"):
        len(Circuit(names))
    checked = hw.check_circuit(wired.model(), wired.pairs(8, 0), names)
    assert len(checked.circuit) == checked.summary["edges"]
    assert set(checked.circuit & FIRST) == wired.PLANTED


def test_a_circuit_prints_short():
    assert repr(FIRST) == "Circuit(['embed->L0H1.v', 'L0H1->L1H2.k', 'L1H2->logits'])"
    large = repr(Circuit(f"L{layer}H{head}->logits" for layer in range(12) for head in range(12)))
    assert "edges: 144" in large and len(large) < 120


def test_overlap_stands_beside_chance_and_each_circuit_is_measured_on_each_task(tmp_path):
    model, tasks = wired.model(), {"one": wired.pairs(12, 0), "two": wired.pairs(12, 1)}
    compared = hw.compare({"a": FIRST, "b": SECOND, "heads": Circuit("L0H1,L1H2")}, model=model, data=tasks)
    overlap = compared.tables["overlap"].set_index(["first", "second", "of"])
    row = overlap.loc["a", "b", "edges"]
    assert [row.shared, row.jaccard, row.first_in_second, row.second_in_first] == [1, 1 / 4, 1 / 3, 1 / 2]
    assert row.chance == pytest.approx(stats.hypergeom.mean(52, 3, 2)) and not row.above_chance
    assert (
        overlap.loc["a", "heads", "edges"].first_in_second == 1 and overlap.loc["a", "b", "heads"].chance == 2 * 1 / 6
    )
    np.testing.assert_allclose(compared.tables["faithfulness"].faithfulness, [1, 0, 1] * 2, atol=1e-3)
    assert "a and b share 1 edge, which is not shown to be more than" in compared.finding
    assert hw.compare({"a": FIRST, "same": FIRST}, model=model).tables["overlap"].above_chance[0]
    assert compared.save(tmp_path / "out").is_file() and (tmp_path / "out" / "overlap.csv").is_file()


def test_what_cannot_be_compared():
    assert "pass model=" in hw.compare({"a": FIRST, "b": SECOND}).warnings[0]
    assert "share 0 edges" in hw.compare({"a": FIRST, "b": Circuit([])}, model=wired.model()).finding
    with pytest.raises(InputError, match="needs the model"):
        hw.compare({"a": FIRST, "b": SECOND}, data=wired.pairs(8, 0))
    known = hw.check_circuit(wired.model(), wired.pairs(8, 0), FIRST)
    with pytest.raises(InputError, match="different shapes"):
        hw.compare({"a": known, "b": SECOND}, model=random_model())

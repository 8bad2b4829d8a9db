"""Progress where stderr is no terminal, by a clock of our own."""

import pytest

from interp.progress import progress_bar


@pytest.fixture
def lines(monkeypatch, capsys):
    def work(total, steps, **options):
        now = [0]
        monkeypatch.setattr("interp.progress.monotonic", lambda: now[0])
        with progress_bar("Work", total, **options) as advance:
            for seconds, amount in steps:
                now[0] += seconds
                advance(amount)
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err.splitlines()

    return work


def test_long_work_prints_a_line_now_and_then(lines):
    assert lines(50, [(1, 1)] * 50) == [
        "Work: 20% after 0:00:10, about 0:00:40 left",
        "Work: 80% after 0:00:40, about 0:00:10 left",
    ]


def test_short_or_hidden_work_is_quiet(lines):
    assert lines(9, [(1, 1)] * 9) == lines(50, [(1, 1)] * 50, show=False) == []


def test_resumed_work_does_not_flatter_the_estimate(lines):
    assert lines(100, [(0, 75), (10, 5)]) == ["Work: 80% after 0:00:10, about 0:00:40 left"]

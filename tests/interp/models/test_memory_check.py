"""A model that cannot fit under a job's memory limit is refused before it is loaded."""

from types import SimpleNamespace

import families
import psutil
import pytest

import headwise as hw
from interp.models import memory_check


@pytest.mark.parametrize(
    ("membership", "file", "unlimited"),
    [
        ("0::/job/step\n", "job/memory.max", "max"),
        ("3:cpu,cpuacct:/\n2:memory:/job/step\n", "memory/job/memory.limit_in_bytes", str(2**63 - 4096)),
    ],
)
def test_the_limit_of_a_control_group_counts(membership, file, unlimited, tmp_path, monkeypatch):
    families.save(tmp_path / "model", "gpt2")
    (tmp_path / "cgroup").write_text(membership)
    limit = tmp_path / file
    limit.parent.mkdir(parents=True)
    monkeypatch.setattr(memory_check, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory_check, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    limit.write_text("1000\n")
    with pytest.raises(hw.InputError, match=r"0\.0 GB are free on cpu"):
        hw.load_pretrained(tmp_path / "model")
    limit.write_text(unlimited)
    assert hw.load_pretrained(tmp_path / "model").cfg.n_layers == 2

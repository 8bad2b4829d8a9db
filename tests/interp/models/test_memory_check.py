"""A model that cannot fit under a job's memory limit is refused before it is loaded."""

from types import SimpleNamespace

import families
import psutil
import pytest

import headwise as hw
from interp.models import memory_check


@pytest.mark.parametrize(
    ("membership", "file", "unlimited", "held"),
    [
        ("0::/job/step\n", "job/memory.max", "max", "anon"),
        ("3:cpu,cpuacct:/\n2:memory:/job/step\n", "memory/job/memory.limit_in_bytes", str(2**63 - 4096), "total_rss"),
    ],
)
def test_the_limit_of_a_control_group_counts(membership, file, unlimited, held, tmp_path, monkeypatch):
    families.save(tmp_path / "model", "gpt2")
    (tmp_path / "cgroup").write_text(membership)
    limit = tmp_path / file
    limit.parent.mkdir(parents=True)
    monkeypatch.setattr(memory_check, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory_check, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=10**10))
    limit.write_text(f"{10**9}\n")
    limit.with_name("memory.stat").write_text(f"file {10**9}\n{held} 0\n")
    assert hw.load_pretrained(tmp_path / "model").cfg.n_layers == 2
    limit.with_name("memory.stat").write_text(f"file 0\n{held} {10**9 - 1000}\n")  # by the job's other workers
    with pytest.raises(hw.InputError, match=r"0\.0 GB are free on cpu"):
        hw.load_pretrained(tmp_path / "model")
    limit.write_text(unlimited)
    assert hw.load_pretrained(tmp_path / "model").cfg.n_layers == 2

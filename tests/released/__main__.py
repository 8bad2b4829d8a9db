"""Writes the record. See the package's docstring."""

import json
import sys
import tempfile
from pathlib import Path

import torch

import interp
import tasks
from released import CASES, STORED, own
from released.inputs import Inputs
from released.record import differences, read_record, rounded


def main(names):
    if Path(interp.__file__).is_relative_to(Path(__file__).parents[2]):
        sys.exit("error: `interp` is this repository's; put the release first on PYTHONPATH")
    torch.set_num_threads(1)
    for name, (task, settings) in own.STORED_RUNS.items():
        if not (STORED / name).exists():
            tasks.train(task, out=STORED / name, **settings)
            (STORED / name / ".lock").unlink(missing_ok=True)
    record = read_record() if names else {}
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder))
        for name in names or CASES:
            case = CASES[name]
            first, *others = (inputs.observe(variant) for variant in case.variants.values())
            record[name] = rounded(first)
            for other in others:
                if found := differences(record[name], other, case.tolerance):
                    sys.exit(f"error: the variants of {name} disagree: {found}")
    lines = [f"{json.dumps(name)}:{json.dumps(record[name], separators=(',', ':'))}" for name in CASES]
    (STORED / "record.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])

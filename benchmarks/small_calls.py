"""What one edit costs in a notebook, beside a plain forward pass: `python -m benchmarks.small_calls`.

Each time is of the whole call, with its preparation and the attention that its report shows.
"""

import time
from collections.abc import Callable
from statistics import median

import torch

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from benchmarks.peers import Peer
from benchmarks.workloads import PROMPTS
from interp.devices import Device
from interp.flags import Parser, add_flags, passed_to

_ROUNDS = 15


@torch.no_grad()
def report(device: Device = "cpu") -> None:
    model = hw.load_pretrained("gpt2", device=device)
    data = hw.read_prompts(PROMPTS, model)
    peer = Peer("gpt2", model, data.on(torch.device(device)))
    calls: dict[str, Callable[[], float]] = {
        "A plain forward pass": lambda: float(peer.logit_diff(model(peer.clean))),
        "`patch` of L9H9": lambda: hw.patch(model, data, components="L9H9").to_frame().patched.item(),
        "`ablate` of L9H9": lambda: hw.ablate(model, data, components="L9H9").to_frame().ablated.item(),
    }
    expected = [calls["A plain forward pass"](), *peer.patch_heads([(9, 9)]), *peer.ablate_heads([(9, 9)])]
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + _ROUNDS):
        for (name, call), value in zip(calls.items(), expected, strict=True):
            began = time.perf_counter()
            found = call()
            times[name].append(time.perf_counter() - began)
            if not abs(found - value) <= 1e-4:
                raise SystemExit(f"{name} gives {found}, and TransformerLens {value}")
    plain = median(times["A plain forward pass"][1:])
    print_heading("Call", "First, s", "Later, s", "In plain passes")
    for name, (first, *later) in times.items():
        print(table_line(name, f"{first:.2f}", f"{median(later):.2f}", f"{median(later) / plain:.2f}"))


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    add_flags(parser, report)
    report(**passed_to(report, parser.parse_args()))

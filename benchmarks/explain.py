"""What `explain` costs on GPT-2: `python -m benchmarks.explain`.

On 15 tokens it is timed beside `ablate_heads` on eight prompts of that length. On 200 tokens, its peak memory and the
size of its page are measured. Each time includes making the page.
"""

import time
from collections.abc import Callable
from statistics import median

import headwise as hw
from analyses.explain.means import PASSAGES
from benchmarks.markdown import print_heading, table_line
from benchmarks.meters import metered
from benchmarks.workloads import PROMPTS
from interp.flags import Parser

_SHORT = "When Mary and John went to the store, John gave a drink to"
_LONG_TOKENS = 200
_ROUNDS = 3


def report() -> None:
    model = hw.load_pretrained("gpt2")
    data = hw.read_prompts(PROMPTS, model)
    calls: dict[str, Callable[[], hw.Scores]] = {
        "`ablate_heads` on `ioi-8.csv`": lambda: hw.ablate_heads(model, data),
        "`explain`, 15 tokens": lambda: hw.explain(model, _SHORT),
    }
    runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            runs[name].append(_cost(call))
    words = model.tokenizer.encode(" ".join([*PASSAGES, *PASSAGES]), add_special_tokens=False)
    long_prompt = model.tokenizer.decode(words[: _LONG_TOKENS - 1])
    runs[f"`explain`, {_LONG_TOKENS} tokens"] = [_cost(lambda: hw.explain(model, long_prompt))]
    print_heading("Call", "Seconds", "CPU seconds", "Peak memory, GB", "Page, MB")
    for name, costs in runs.items():
        print(table_line(name, *(f"{median(values):.1f}" for values in zip(*costs, strict=True))))


def _cost(call: Callable[[], hw.Scores]) -> tuple[float, ...]:
    began = time.process_time()
    with metered() as reading:
        result = call()
        page = hw.Report(result.title, result).html()
    if any("Left out" in warning for warning in result.warnings):
        raise SystemExit(f"a part is missing: {result.warnings}")
    return reading.seconds, time.process_time() - began, reading.peak_bytes / 1e9, len(page.encode()) / 1e6


if __name__ == "__main__":
    Parser(description=__doc__).parse_args()
    report()

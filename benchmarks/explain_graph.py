"""Whether GPT-2's answers need the neurons of their graphs: `python -m benchmarks.explain_graph`.

Each prompt is explained with the defaults, so its answer is the model's own next token.
"""

import sys
from collections.abc import Sequence

import pandas as pd

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.errors import exit_status
from interp.flags import Parser

PROMPTS = (
    "The Xbox is a console made by",
    "Water is made of hydrogen and",
    "The president lives in the White",
    "Monday, Tuesday, Wednesday,",
    "One, two, three, four,",
    "She opened the door and turned on the",
    "They spread the bread with peanut",
    "In Madrid, most people speak",
    "The dog wagged its",
    "It was raining cats and",
    "After Tom and Sara left, Tom sent a note to",
    "import numpy as",
    "The theory of relativity is due to Albert",
    "North, south, east and",
    "He was born in Tokyo, the capital of",
    "The girls said that they had hurt",
    "Neither the king",
    "Thank you very",
    "The Earth orbits around the",
    "Lionel Messi plays for",
)
"""Facts, idioms, counting, copying and code. GPT-2 gives each answer a probability over 0.2."""


def largest_gap(graph: hw.PromptGraph) -> float:
    """Between a node's input, and its incoming edges with the biases and what was left out."""
    nodes = graph.nodes.set_index("node")
    incoming = graph.edges.groupby("target").weight.sum()
    return float((incoming + nodes.bias + nodes.left_out - nodes.input).abs().max())


def report() -> None:
    model = hw.load_pretrained("gpt2")
    print_heading("Prompt", "Answer", "Probability", "Supporting neurons", "Kept without them", "Without random ones")
    rows = []
    for prompt in PROMPTS:
        graph = hw.explain(model, prompt).graph
        assert graph is not None
        kept = graph.removal.groupby("removed").kept.median()
        probability, count = graph.removal.probability[0], graph.removal.neurons[1]
        rows.append((probability, count, kept["supporting"], kept["random"], largest_gap(graph)))
        answer = graph.nodes.token.iloc[-1].strip()
        print(table_line(prompt, answer, *_cells(*rows[-1][:4])), flush=True)
    table = pd.DataFrame(rows)
    print(table_line("Median", "", *_cells(*table.median()[:4])))
    print(f"\nThe parts of every node's input add up to it within {table[4].max():.1g}.")


def _cells(probability: float, count: float, without_supporting: float, without_random: float) -> list[str]:
    return [f"{probability:.2f}", f"{count:.0f}", f"{without_supporting:.3f}", f"{without_random:.3f}"]


def main(argv: Sequence[str] | None = None) -> int:
    description = "Remove the supporting neurons of twenty graphs, and as many random ones."
    Parser(prog="python -m benchmarks.explain_graph", description=description).parse_args(argv)
    return exit_status(report)


if __name__ == "__main__":
    sys.exit(main())

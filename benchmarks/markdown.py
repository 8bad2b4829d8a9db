"""The tables that the benchmarks print."""


def table_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def print_heading(*names: str) -> None:
    print(table_line(*names), "|---" * len(names) + "|", sep="\n")

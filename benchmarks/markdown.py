"""The tables that the benchmarks print."""


def table_line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_heading(*names: str) -> None:
    print(table_line(*names))
    print("|---" * len(names) + "|")

"""The part of a report that shows each answer token's own effect."""

import pandas as pd

from interp.report import figures
from interp.report.findings import row_name
from interp.report.views import HeatMap, Table, View
from interp.results.effects import KEYS, Effects

_ROWS_DRAWN = 12
_EXAMPLES_SHADED = 8
_TOKENS_DRAWN = 64


def views(per_token: pd.DataFrame, effects: Effects, label: str) -> list[View]:
    """Of the rows whose effects on single tokens are largest. Those of opposite signs may cancel in a whole answer."""
    keys = [key for key in KEYS if key in per_token]
    table = per_token.dropna(subset="effect")
    row = table.groupby(keys, sort=False).ngroup()
    leading = table.effect.abs().groupby(row).mean().nlargest(_ROWS_DRAWN).index
    parts = {row_name(table[row == number].iloc[0]): table[row == number] for number in leading}
    drawn = pd.concat(parts, names=["name"]).reset_index("name")
    if "wrong" in drawn:
        drawn["token"] = drawn.token.where(drawn.token == drawn.wrong, drawn.token + "/" + drawn.wrong)

    top = drawn[drawn.name == drawn.name.iloc[0]]
    sizes = top.effect.abs().groupby(top.example).sum().sort_values(ascending=False, kind="stable")
    examples = sizes.index[~pd.Index(effects.numbers[sizes.index]).duplicated()]
    first = int(examples[0])
    found: list[View] = [_of_example(drawn[drawn.example == first], int(effects.row_numbers[first]), label)]
    if len(examples) > 1:
        found.append(_shaded(top, effects, list(examples[:_EXAMPLES_SHADED]), label))
        if top.groupby("example").size().nunique() == 1 < top.groupby("example").size().max():
            found.append(_by_index(drawn, label))
    return found


def _of_example(rows: pd.DataFrame, row_number: int, label: str) -> HeatMap:
    tokens = rows.drop_duplicates("index").token
    caption = f"The {label} of each token, given those before it, in the example that the top row matters most for."
    return _heat_map(
        f"Each token of the answer in row {row_number}", rows, figures.token_labels(tokens), label, caption
    )


def _by_index(rows: pd.DataFrame, label: str) -> HeatMap:
    caption = "The mean over the examples, whose answers all have one length."
    return _heat_map("Each place in the answers", rows, list(map(str, sorted(set(rows["index"])))), label, caption)


def _heat_map(title: str, rows: pd.DataFrame, tokens: list[str], label: str, caption: str) -> HeatMap:
    names = rows.drop_duplicates("name")
    values = rows.pivot_table("effect", "name", "index").loc[names.name].iloc[:, :_TOKENS_DRAWN]
    if len(tokens) > _TOKENS_DRAWN:
        caption += f" These are the first {_TOKENS_DRAWN} of {len(tokens):,} tokens."
    return figures.heatmap(
        title,
        values,
        x=tokens[:_TOKENS_DRAWN],
        y=list(names.name),
        x_title="token of the answer",
        y_title="",
        value_title=label,
        caption=caption,
        names=[[component] * values.shape[1] for component in names.component],
    )


def _shaded(rows: pd.DataFrame, effects: Effects, examples: list[int], label: str) -> Table:
    answers = [rows[rows.example == example] for example in examples]
    frame = pd.DataFrame(
        {
            "row": effects.row_numbers[examples],
            "answer": [list(zip(answer.token, answer.effect, strict=True)) for answer in answers],
            "largest": [answer.effect.iloc[answer.effect.abs().argmax()] for answer in answers],
        }
    )
    caption = (
        f"The examples that it matters most for. Each token is shaded by its {label}, orange above zero and blue "
        "below, as a share of the largest in its answer."
    )
    return Table(f"The tokens that {rows.name.iloc[0]} matters for", frame, caption)

"""Rows of token ids as one tensor, padded on the right."""

import torch
from jaxtyping import Int
from torch import Tensor

PAD = -1
"""Fills rows on the right. It is no model's token, so lengths are never stored apart from the tokens."""


def lengths(tokens: Int[Tensor, "row position"]) -> Int[Tensor, " row"]:
    return (tokens != PAD).sum(1)


def unpadded(row: Int[Tensor, " position"]) -> list[int]:
    return row[row != PAD].tolist()


def padded_to(tokens: Tensor, width: int) -> Tensor:
    """Padded, or cut, to a width."""
    return torch.nn.functional.pad(tokens, (0, width - tokens.shape[1]), value=PAD)


def trimmed(tokens: Tensor) -> Tensor:
    return tokens[:, : int(lengths(tokens).max())] if len(tokens) else tokens


def at_least_one_wide(tokens: Tensor) -> Tensor:
    """For answers. A row that has none still has an output, at its prompt's last token."""
    return tokens if tokens.shape[1] else padded_to(tokens, 1)


def stacked(*parts: Tensor) -> Tensor:
    width = max(part.shape[1] for part in parts)
    return torch.cat([padded_to(part, width) for part in parts])


def joined(first: Tensor, second: Tensor) -> Tensor:
    """Each row of `first` followed at once by the same row of `second`."""
    both = torch.cat([first, torch.full_like(second, PAD)], 1)
    places = lengths(first)[:, None] + torch.arange(second.shape[1])
    return trimmed(both.scatter(1, places, second))


def at_positions(values: Tensor, positions: Int[Tensor, "row answer"]) -> Tensor:
    """`values[row, positions[row]]` for each row."""
    return values[torch.arange(len(values), device=values.device)[:, None], positions]

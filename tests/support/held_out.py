"""Validation rows for tests."""

from dataclasses import replace

import torch


def unrelated(batch):
    """The rows of a `random_batch` behind a token that none of its prompts begins with."""
    start = torch.full((len(batch), 1), 9)
    return replace(batch, prompts=torch.cat([start, batch.prompts], 1), corrupt=torch.cat([start, batch.corrupt], 1))

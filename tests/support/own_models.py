"""Hugging Face's own tiny models, and examples for them."""

import torch
import zoo
from zoo_table import CLEAN, CORRUPT, TABLE

import headwise as hw

PAIRS = hw.Batch.from_tokens(CLEAN, [7] * 4, wrong=[9] * 4, corrupt=CORRUPT)
TOKENS = torch.tensor([CLEAN[1]])


def original(name):
    model_type, switches, _ = TABLE[name]
    return zoo.original(zoo.config(model_type, **switches))

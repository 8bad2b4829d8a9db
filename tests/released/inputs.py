"""The models and files that the cases read, in a scratch folder. No weight depends on the code under test."""

import contextlib
import io
import itertools
import json
import os
import shutil
from functools import cached_property
from unittest import mock

import pandas as pd
import safetensors.torch
import torch

import interp
import tasks
from released import own
from released.record import STORED, plain

NAMES = ["Anna", "Paul", "Laura", "Mark", "Kevin", "Sarah"]
WORDS = [*NAMES, "met", "saw", "and", "then", "at", "the", "park", "today", "thanked"]


class Inputs:
    """Cases run inside `folder`, so the paths in a summary are the same everywhere."""

    def __init__(self, folder):
        self.folder, self._runs = folder, {}
        for name in own.STORED_RUNS:
            shutil.copytree(STORED / name, folder / "runs" / name)
        shutil.copytree(STORED.parent / "run-1", folder / "runs" / "max-list")
        _write_gpt2(folder / "gpt2")
        _write_corpus(folder / "corpus")
        digits = [" ".join(f"{row * 377 % 1296 // 6**place % 6}" for place in range(4)) for row in range(1, 41)]
        pairs = [(clean, f"{clean[:-1]}{(int(clean[-1]) + 3) % 6}") for clean in digits]
        rows = [{"clean": a, "corrupt": b, "answer": a[-1], "wrong": b[-1]} for a, b in pairs]
        pd.DataFrame(rows[:20]).to_csv(folder / "digits.csv", index=False)
        pd.DataFrame(rows[20:]).to_json(folder / "reference.jsonl", orient="records", lines=True)
        self.prompts.to_csv(folder / "prompts.csv", index=False)
        (folder / "lines.txt").write_text("3 5 1 4\n\n0 2 2 5\n")
        (folder / "hypothesis.json").write_text(json.dumps({"heads": ["L0H0", "L1H1"], "edges": ["L0H1->logits"]}))
        grid = 'task = "released.own:Reverse"\nseeds = [0, 1]\n[grid]\nlr = [0.01, 0.02]\n[set]\nsteps = 3\n'
        (folder / "grid.toml").write_text(grid)

    def observe(self, variant):
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(io.StringIO()),
            mock.patch.dict(os.environ, HEADWISE_CACHE=str(self.folder / "cache")),
        ):
            return plain(variant(self))

    def run(self, name):
        if name not in self._runs:
            self._runs[name] = tasks.load(self.folder / "runs" / name)
        return self._runs[name]

    def subject(self, name, pairs):
        """A model, and distinct examples for it. Only GPT-2's differ in length."""
        if name == "gpt2":
            return self.gpt2, interp.read_prompts(self.folder / "prompts.csv", self.gpt2)
        run = self.run(name)
        return run.model, (run.task.pairs if pairs else run.task.data)("test", 24)

    @cached_property
    def gpt2(self):
        return interp.load_pretrained(self.folder / "gpt2")

    @cached_property
    def prompts(self):
        """Each answer is the word that the clean prompt favours most over the corrupt one, so the gap is wide."""
        from transformers import AutoTokenizer, GPT2LMHeadModel

        model = GPT2LMHeadModel.from_pretrained(self.folder / "gpt2")
        tokenizer = AutoTokenizer.from_pretrained(self.folder / "gpt2")
        words = [f" {word}" for word in WORDS]
        ids = [tokenizer.encode(word)[-1] for word in words]
        middles = itertools.cycle(["and", "at the park and", "today and then"])
        rows = []
        for (first, second), middle in zip(list(itertools.permutations(NAMES, 2))[:18], middles, strict=False):
            texts = [f"{first} met {second} {middle} {name} thanked" for name in (first, second)]
            with torch.no_grad():
                logits = model(torch.tensor([tokenizer.encode(f"<s>{text}") for text in texts])).logits[:, -1, ids]
            gain = logits[0] - logits[1]
            rows.append((*texts, words[gain.argmax()], words[gain.argmin()]))
        return pd.DataFrame(rows, columns=["clean", "corrupt", "answer", "wrong"])

    def reseeded(self, task, **settings):
        """The folder of a built-in task's run, with seeded weights in place of trained ones."""
        folder = self.folder / "runs" / task
        if not folder.exists():
            tasks.train(task, out=folder, steps=0, pool=16, progress=False, **settings)
            state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
            safetensors.torch.save_file(own.seeded(state, scale=0.3), folder / "model.safetensors")
        return folder


def _write_gpt2(folder):
    """A byte-level tokenizer that knows a few words, and writes a year of the 1700s as two tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    merges = [("Ġ", "1"), ("Ġ1", "7"), *itertools.product("0123456789", repeat=2)]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [*NAMES, *(f"Ġ{word}" for word in WORDS)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, ignore_merges=True))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 96}
    with torch.random.fork_rng():
        model = GPT2LMHeadModel(GPT2Config(vocab_size=len(pieces), bos_token_id=0, eos_token_id=1, **shape))
    model.load_state_dict(own.seeded(dict(model.named_parameters())), strict=False)
    model.save_pretrained(folder)


def _write_corpus(folder):
    people = [("Ein Mann", "A man"), ("Eine Frau", "A woman"), ("Ein Kind", "A child")]
    verbs = [("putzt", "cleans"), ("malt", "paints"), ("sucht", "seeks"), ("baut", "builds")]
    things = [("ein Fenster", "a window"), ("einen Hut", "a hat"), ("eine Bank", "a bench"), ("ein Boot", "a boat")]
    pairs = [
        [" ".join(side) + "." for side in zip(*row, strict=True)] for row in itertools.product(people, verbs, things)
    ]
    folder.mkdir()
    parts = {"val": pairs[::6], "test": pairs[1::6], "train": [pair for at, pair in enumerate(pairs) if at % 6 > 1]}
    for name, part in parts.items():
        for language, lines in zip(("de", "en"), zip(*part, strict=True), strict=True):
            (folder / f"{name}.{language}").write_text("\n".join(lines) + "\n")

"""A tiny German-English corpus from a grammar, with a verb-final clause."""

import itertools
import random

PEOPLE = [("Ein Mann", "der", "A man"), ("Eine Frau", "die", "A woman"), ("Ein Kind", "das", "A child")]
VERBS = [("putzt", "cleaning"), ("trägt", "carrying"), ("malt", "painting"), ("sucht", "seeking")]
THINGS = [("ein Fenster", "a window"), ("einen Hut", "a hat"), ("eine Bank", "a bench"), ("ein Boot", "a boat")]
PLACES = [("", ""), (" hier", " here"), (" heute", " today")]


def sentences():
    pairs = []
    for (who, relative, person), (tut, doing), (was, thing), (wo, where) in itertools.product(
        PEOPLE, VERBS, THINGS, PLACES
    ):
        pairs.append((f"{who} {tut}{wo} {was}.", f"{person} is {doing} {thing}{where}."))
        pairs.append((f"{who}, {relative} {was} {tut}, sitzt{wo}.", f"{person} {doing} {thing} sits{where}."))
    random.Random(0).shuffle(pairs)
    return pairs


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    pairs = sentences()
    for name, part in {"train": pairs[40:], "val": pairs[:20], "test": pairs[20:40]}.items():
        for language, lines in zip(("de", "en"), zip(*part, strict=True), strict=True):
            (folder / f"{name}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder

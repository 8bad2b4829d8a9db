"""Parallel text: a sentence a line, in a file for each language."""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from interp.errors import UNDER_COMMAND, InputError, option
from interp.files import cache_folder, write_files
from interp.textfiles import MAX_BYTES, read_text
from tasks.task import Split

Pairs = list[tuple[str, str]]

MULTI30K = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
MULTI30K_FILES = {
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
}
"""The SHA-256 of each."""


def multi30k() -> Path:
    """The folder of Multi30k in the user's cache. Files that it lacks, or that are damaged, are downloaded."""
    folder = cache_folder() / "multi30k"
    for name, digest in MULTI30K_FILES.items():
        if (folder / name).is_file() and hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest:
            continue
        advice = f"name a folder of parallel text with {_settings(data='FOLDER')}"
        try:
            with urlopen(f"{MULTI30K}/{name}", timeout=30) as response:
                content = response.read(MAX_BYTES)
        except (OSError, HTTPException) as error:
            raise InputError(f"cannot download {MULTI30K}/{name} ({error}); {advice}") from error
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"what {MULTI30K}/{name} gave does not have the expected SHA-256; try again, or {advice}")
        write_files(folder, {name: content})
    return folder


def read_split(folder: Path, languages: tuple[str, str], split: Split, test: str = "test") -> Pairs:
    """The pairs of the files whose names begin with `train`, with `val` or `dev`, or with `test`.

    A folder that holds just one pair of files is split 90/5/5 by a hash of the source sentence.
    """
    files = _files(folder, languages)
    if len(files) == 1:
        pairs = _aligned(*next(iter(files.values())))
        return [pair for pair in pairs if _split_of(pair[0]) == split]
    starts = {"train": ("train",), "validation": ("val", "dev"), "test": (test.lower(),)}[split]
    names = [name for name in files if name in starts] or [name for name in files if name.startswith(starts)]
    if len(names) != 1:
        advice = f"; choose with {_settings(test='NAME')}" if split == "test" else ""
        raise InputError(
            f"{folder} needs one pair of {split} files, whose names begin with {' or '.join(starts)}, "
            f"but has {len(names)} among {', '.join(files)}{advice}"
        )
    return _aligned(*files[names[0]])


def _settings(**placeholders: str) -> str:
    """As the caller would give them."""
    pairs = [f"{key}={value}" for key, value in placeholders.items()]
    return option("set", " ".join(pairs)) if UNDER_COMMAND.get() else ", ".join(pairs)


def _files(folder: Path, languages: tuple[str, str]) -> Mapping[str, tuple[Path, Path]]:
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}; name one of parallel text with {_settings(data='FOLDER')}")
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    pattern = rf"([^.].*)[._-]({'|'.join(map(re.escape, languages))})(?:\.txt)?(?:\.gz)?"
    for path in sorted(folder.iterdir()):
        match = re.fullmatch(pattern, path.name.lower())
        twin = found[match[1]].setdefault(match[2], path) if match else path
        if twin != path and read_text(twin) != read_text(path):
            raise InputError(f"{twin} and {path.name} differ, and only one can be read; remove the other")
    if not found:
        raise InputError(
            f"{folder} has no files named like train.{languages[0]} and train.{languages[1]}; "
            f"for other languages, use {_settings(source='CODE', target='CODE')}"
        )
    for paths in found.values():
        if lacking := set(languages) - paths.keys():
            raise InputError(f"{next(iter(paths.values()))} has no partner in the language {lacking.pop()}")
    return {name: (paths[languages[0]], paths[languages[1]]) for name, paths in found.items()}


def _aligned(source: Path, target: Path) -> Pairs:
    """Lines end at newlines alone: `splitlines` also cuts at characters that real corpora hold in mid-sentence."""
    texts = read_text(source), read_text(target)
    lines = [text.removesuffix("\n").split("\n") for text in texts]
    if len(lines[0]) != len(lines[1]):
        lines = [text.rstrip().split("\n") for text in texts]
    if len(lines[0]) != len(lines[1]):
        raise InputError(f"{source} has {len(lines[0]):,} lines, but {target} has {len(lines[1]):,}")
    return [(a.strip(), b.strip()) for a, b in zip(*lines, strict=True) if a.strip() or b.strip()]


def _split_of(sentence: str) -> Split:
    """Saved runs rely on this for their splits, so it must never change."""
    share = zlib.crc32(" ".join(sentence.lower().split()).encode()) % 20
    if share == 0:
        return "test"
    return "validation" if share == 1 else "train"

"""Finds the techniques' commands: each folder of `analyses` that has a `command.py` is one."""

from importlib import import_module
from pathlib import Path

import analyses
from analyses.common.commands import Command


def command_names() -> list[str]:
    files = [file for folder in analyses.__path__ for file in Path(folder).glob("*/command.py")]
    return sorted(file.parent.name for file in files)


def load_command(name: str) -> Command:
    return import_module(f"analyses.{name}.command").COMMAND

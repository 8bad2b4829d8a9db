"""Commands, run in this process."""

from headwise.__main__ import main


def command(name):
    """`headwise NAME`, as a function from its arguments to its exit status."""
    return lambda words: main([name, *words])


def module_command(module):
    """The same for `python -m MODULE`."""
    return main if module == "tasks" else command(module.removeprefix("analyses."))


def run(technique, *arguments):
    try:
        return command(technique)(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code

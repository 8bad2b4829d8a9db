"""The command lines: their options, opening a MODEL, and output folders."""

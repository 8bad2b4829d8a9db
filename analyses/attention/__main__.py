from analyses.cli.command import run

raise SystemExit(run("attention", None))

from analyses.cli.command import run

raise SystemExit(run("weights", None))

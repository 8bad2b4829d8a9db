from analyses.cli.run import run

raise SystemExit(run("knockout", None))

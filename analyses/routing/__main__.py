from analyses.cli.run import run_command

raise SystemExit(run_command("routing"))

"""A folder for each technique. `headwise` exports their functions, and `analyses.cli` finds their commands."""

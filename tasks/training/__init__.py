"""From a task to a trained run: the recipe, the trainer, run folders, evaluation and grids."""

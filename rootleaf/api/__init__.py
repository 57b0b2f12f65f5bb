"""Training and evaluation, from a recipe or a run folder to a result."""

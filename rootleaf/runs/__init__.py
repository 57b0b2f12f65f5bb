"""The run folder: its record, checkpoints and log, and its older formats."""

"""Checkpoints, the output folder, and what makes a run the same run."""

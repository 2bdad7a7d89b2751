"""The names of a fold's checkpoints, without the extension."""

FINAL = "checkpoint_final"
LATEST = "checkpoint_latest"
PREVIOUS = "checkpoint_previous"
BEST = "checkpoint_best"

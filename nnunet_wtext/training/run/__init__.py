"""The parts of a training run: its split, loop, ranks, signals, timer, metrics and validation."""

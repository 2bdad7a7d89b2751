"""File access, locks, logging, process resources, Dice and slice plots."""

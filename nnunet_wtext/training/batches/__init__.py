"""Patch sampling, data loading and augmentation: from preprocessed cases to the network's input batch."""

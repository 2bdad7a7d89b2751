"""The steps from image files to a preprocessed dataset: import, check, add labels, configure and cache."""

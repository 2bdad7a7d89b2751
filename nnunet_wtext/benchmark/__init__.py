"""Benchmarks and their jobs, comparison of trained models, offline self-training and the demo."""

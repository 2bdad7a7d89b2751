"""Prediction, ranking of unlabeled scans, and model export."""

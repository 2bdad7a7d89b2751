"""Segmentation metrics, and statistics that compare methods."""

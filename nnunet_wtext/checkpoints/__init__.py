"""Checkpoint files: their names, schema, loading and saving."""

"""Losses in plain torch, for 2D and 3D alike."""

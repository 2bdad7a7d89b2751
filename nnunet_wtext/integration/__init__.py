"""Code that depends on the internals of nnU-Net or torch."""

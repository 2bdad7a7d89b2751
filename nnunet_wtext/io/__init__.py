"""Images and their geometry. `read` and `write` dispatch to one module per file format."""

"""Arguments and display. Commands import their implementation lazily, so that --help starts fast."""

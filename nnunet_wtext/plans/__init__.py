"""The typed plan, its options, and the settings and architectures that are derived from the data."""

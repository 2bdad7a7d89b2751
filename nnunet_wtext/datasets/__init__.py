"""A dataset's layout on disk, dataset.json, cases, patients, folds and provenance."""

"""Building blocks of the trainers: data loading, semi-supervised components, optimizers and the run's state."""

from tensoryard.image._batch import kernel_counts  # noqa: F401  # OLD

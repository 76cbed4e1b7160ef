"""The `metal` backend, for Apple's GPUs."""

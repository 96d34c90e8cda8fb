"""Running the frozen models on one CPU or many GPUs, with their outputs going to the cache."""

"""The text model, as Flax modules that hold parameters and nothing else."""

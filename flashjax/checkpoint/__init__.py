"""Reading checkpoints in the format of the release."""

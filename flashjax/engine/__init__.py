"""Continuous batching: requests are scheduled into steps, run on the device, and sampled."""

"""Checks for someone who has the hardware and the weights."""

"""Measuring speed: workloads, statistics, rooflines and a search for settings."""

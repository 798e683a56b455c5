"""Turning a run's outputs into metrics."""

"""Calibration, recipes, plans, and running a plan."""

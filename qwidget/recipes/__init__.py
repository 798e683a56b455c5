"""Recipes, the plans that resolve them against a model, their history, and selecting by name."""

"""Measuring on the workers of an executor. They get the tapes and the frozen weights, not the model's code."""

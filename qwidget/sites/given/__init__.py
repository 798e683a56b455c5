"""Quantizers that come from outside, with their own scales."""

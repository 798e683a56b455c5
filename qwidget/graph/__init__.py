"""Batches, capture of a model as a tape of calls, and replay."""

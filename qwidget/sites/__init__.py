"""Backends as data, and where they put the quantizers of a graph."""

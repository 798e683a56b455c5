"""Quantizers that come from outside, with their own scales. `source.Source` says what each kind must provide."""

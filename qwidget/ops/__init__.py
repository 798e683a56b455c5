"""Calls of torch functions: what each one is, and the steps of composite ones."""

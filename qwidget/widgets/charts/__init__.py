"""The bqplot figures. Each is built once and updated in place, because closing a figure leaks it."""

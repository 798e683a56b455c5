"""Reading the data once, and keeping all that is measured on it."""

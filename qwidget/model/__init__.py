"""Borrowing the user's model and handing it back unchanged, and reading the batches that it takes."""

"""Taking a recipe out to a runtime."""

"""What mends a recipe: advice, repairs and tuning. They measure and propose; only the history applies."""

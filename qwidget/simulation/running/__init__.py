"""Running the model under a setting, from cached values where possible."""

"""Running the model under a setting, and scoring its outputs."""

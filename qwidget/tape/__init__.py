"""A forward pass as a tape of calls, and what runs on one: replays and gradients."""

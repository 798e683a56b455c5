"""The parts of the dashboard. Each paints itself from the session, and asks the session for edits."""

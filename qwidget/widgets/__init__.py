"""The dashboard. `docs/dashboard.md` says how to use it and how its parts fit together."""

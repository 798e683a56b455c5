"""The dashboard. `docs/dashboard.md` says how to use it, and `docs/architecture.md` how its parts fit together."""

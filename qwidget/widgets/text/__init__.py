"""How the dashboard writes HTML, numbers and metrics."""

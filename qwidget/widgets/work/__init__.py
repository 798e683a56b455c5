"""The thread that runs the dashboard's jobs, and when it may run and repaint."""

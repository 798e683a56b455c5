"""Reading the data, calibrating, running a plan, and keeping what was measured."""

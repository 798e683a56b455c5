"""The HTML report: one file that opens with no network and no kernel."""

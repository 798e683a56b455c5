"""Files: saved analyses and HTML reports."""

"""Saved analyses. docs/formats.md describes the file."""

"""The Python halves of the widgets that are written in TypeScript, in `js/`."""

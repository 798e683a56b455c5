"""Another tool's quantized torch model, as a folder or loaded, beside the float model that it was made from.

`contents` opens it, a file in `formats/` reads its layers, `pairing` matches them with the float model's, `factors`
recovers what SmoothQuant or AWQ moved between them, and `source` turns all that into sites.
"""

"""A quantized ONNX file as the source of a float file's sites.

Quantizers fold constants, drop nodes and rename tensors, so names alone do not say what belongs together. `lowering`
rewrites their file as a float graph with a marker for each quantizer. `matching` runs that graph beside the float one
and pairs their calls by structure and values, and `placing` turns the pairs into sites.
"""

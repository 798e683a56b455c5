"""Number formats, fake quantization, statistics, observers and metrics."""

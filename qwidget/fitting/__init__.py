"""Jobs that fit repairs on the calibration data, each from the float inputs of its own layer."""

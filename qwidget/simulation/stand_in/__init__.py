"""A quantized stand-in for the user's model, which runs on new inputs."""

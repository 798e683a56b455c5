"""Running the real model while its calls are intercepted and recorded."""

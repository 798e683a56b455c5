"""Files: saved analyses, HTML reports and ONNX models."""

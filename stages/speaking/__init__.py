"""What the voices that speak a phrase at a time share: their talker, phonemes, and ONNX files."""

import os

# onnxruntime reports to its makers unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

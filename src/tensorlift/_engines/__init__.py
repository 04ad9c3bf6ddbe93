"""Run device stages in this process: on TensorFlow, OpenVINO or JAX, alone or in batches."""

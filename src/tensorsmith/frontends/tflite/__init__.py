"""Reads TensorFlow Lite files, with neither TensorFlow nor LiteRT."""

"""Reads Keras models and SavedModels, through TensorFlow's own converter."""

"""`compile` and `build`: the stages, in order."""

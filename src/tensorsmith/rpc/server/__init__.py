"""The side that runs libraries. It and all that it imports need only the standard library."""

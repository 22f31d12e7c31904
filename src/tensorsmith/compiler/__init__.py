"""From a graph or a tensor expression to a library."""

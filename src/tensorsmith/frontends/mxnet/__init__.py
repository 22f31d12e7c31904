"""MXNet models: a Gluon block, or the symbol and the weights that `export` writes."""

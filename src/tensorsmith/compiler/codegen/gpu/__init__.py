"""Device kernels as CUDA, OpenCL or Metal, and the host code that launches them."""

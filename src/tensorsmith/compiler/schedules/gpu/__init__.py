"""The default schedules for GPUs, which CUDA, OpenCL and Metal share."""

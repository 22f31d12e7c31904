"""Default schedules. They go by index patterns and the target, and use only public primitives."""

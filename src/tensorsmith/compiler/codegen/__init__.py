"""From loops to C, and from C and the runtime to a library."""

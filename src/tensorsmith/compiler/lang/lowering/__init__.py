"""From a schedule to explicit loops, buffers and vectors."""

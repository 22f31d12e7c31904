"""Types, expressions, symbolic sizes and loop nests, with their printer, verifier and simplifier."""

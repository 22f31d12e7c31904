"""Types, expressions, symbolic sizes and loop nests, with printer, verifier and simplifier."""

"""Exact, reproducible allreduce over the PRISM v2.0 protocol."""

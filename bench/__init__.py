"""Propfan's benchmarks and whole-model checks; run them with `python -m bench`."""

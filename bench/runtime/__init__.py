"""Measures what matters to a program that embeds the library: shapes, ranges, threads, memory, caches and decoding."""

"""Measures what matters to a program that embeds the library: new shapes, threads, memory, the cache and decoding."""

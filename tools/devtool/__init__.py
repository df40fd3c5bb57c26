"""The code behind ./dev. It runs on any Python 3.9 or later and uses the standard library alone."""

"""Faster ways to the same results, and several processes."""

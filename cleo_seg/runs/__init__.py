"""Runs that can be killed and go on: what they store, and whose a folder is."""

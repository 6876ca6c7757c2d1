"""Cleave as a method of the paper's protocol, --method cleave. cleave.py has what works on any model."""

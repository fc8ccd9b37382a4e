"""Triton's interpreter, and what speeds it up."""

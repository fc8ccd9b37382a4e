"""The rules for each part of a model, and what replaces it."""

"""Binding and launching a Triton kernel."""

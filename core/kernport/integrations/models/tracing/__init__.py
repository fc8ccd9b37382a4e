"""Turns a module's Python code into a graph of PyTorch ops, without running any of them."""

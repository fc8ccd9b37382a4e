"""What `kernport coverage` runs: one process records a script's calls, and another tries them.

The second has a bare device and the real `enable()`, so no rule of who serves what is stated twice.
"""

"""`kernport run` puts this folder on `PYTHONPATH`, so that each Python under it runs `sitecustomize`."""

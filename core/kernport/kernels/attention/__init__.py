"""Attention in tiles, so that no matrix of scores ever reaches memory."""

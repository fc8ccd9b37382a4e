"""Resizing of images. Every kernel, in either direction, gathers one tile of a dense result."""

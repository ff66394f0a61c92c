"""Nudged elastic bands: the path of least energy between two structures, and its barrier."""

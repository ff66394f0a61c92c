"""Closed meshes of a tiled cell: the smooth surface, or the staircase of its voxels."""

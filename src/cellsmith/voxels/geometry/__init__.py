"""Shapes as solid fractions of voxels: level sets, lattices, meshes, and the boundary that labels sample."""

"""The names by which an image describes itself, so that it is read without options."""

PLOT_MARK = {"Creator": "cellsmith"}  # in the metadata of a plot, which is then taken for no slice
SOLID_VARIABLE = "solid"  # the array that is taken among several: 0 is void, and 1 is solid
LEVEL_SET_VARIABLE = "level_set"  # a design's smooth part, which is where this is negative
SOLID_MATERIAL = "solid_material"  # a root attribute, as are the next: the material of that array's 1
VERIFIED_GRID = "verified_grid"  # of a smooth part: the coarser of the two that gave its tensor
SPACING = "spacing"  # the voxel's edges along x, y and z
PLANE = "plane"  # strain or stress

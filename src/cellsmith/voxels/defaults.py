"""The defaults of a homogenization. This imports nothing, so that the command's help can show them."""

TOLERANCE = 1e-5  # relative error of the tensor: far below that of the grid, and within single precision
MOST_ITERATIONS = 5000  # of one load case
PRECONDITIONER = "auto"
PLANE = "strain"
ELEMENT = "hybrid"
BOUNDARY = "auto"
BOUNDARIES = ("auto", "periodic", "mirror")
REFINE = 1
RAW_DTYPE = "uint8"
SHEET_LATTICES = ("gyroid", "diamond", "schwarz-p")
LATTICES = (*SHEET_LATTICES, "octet", "bcc", "kelvin")
GRID = 64  # voxels along the longest edge of a lattice or a mesh: a gyroid is then within 1%

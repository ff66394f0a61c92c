"""The defaults of a homogenization. This imports nothing, so that the command's help can show them."""

TOLERANCE = 1e-5  # relative error of the tensor: far below that of the grid, and within single precision
MOST_ITERATIONS = 5000  # of one load case
PRECONDITIONER = "auto"
PLANE = "strain"
RAW_DTYPE = "uint8"

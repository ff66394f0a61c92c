"""The defaults of a design. Nothing is imported here, so that `--help` can show them at once."""

YOUNG = 1.0
POISSON = 0.3
CONDUCTIVITY = 1.0
SYMMETRY = "auto"
DENSITY = "nodal"
VOID = 1e-6  # with none, the solves would be singular
PENALTY = 2
OPTIMIZER = "linearized"
SEED = 0
TOLERANCE = 0.01
ATTEMPTS = 4
MAX_EVALUATIONS = 500
TILES = 1
PICTURE_TILES = 2  # so that a picture shows how the cells join

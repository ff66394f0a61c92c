"""The defaults of the commands for atoms, and of their functions. `--help` reads them, so import nothing."""

OPTIMIZER = "precon"
FMAX = 0.05  # eV/A
STEPS = 500
PRESSURE_GPA = 0.0
CELL = "auto"
CELL_FILTER = "frechet"

ELASTIC_STRAIN = 0.005
ELASTIC_FMAX = 0.001  # eV/A. Forces that are left would show in the differences of the stress

EVERY = 100  # steps of dynamics, from one frame to the next

RELAXED_FILE = "relaxed.extxyz"
EVALUATED_FILE = "energies.extxyz"
ELASTIC_FILE = "elastic.json"
FINAL_FILE = "final.extxyz"

"""The defaults of the commands for atoms, and of their functions. `--help` reads them, so import nothing."""

OPTIMIZER = "precon"
FMAX = 0.05  # eV/A
STEPS = 500
PRESSURE_GPA = 0.0
CELL = "auto"
CELL_FILTER = "frechet"

ELASTIC_STRAIN = 0.005
ELASTIC_FMAX = 0.001  # eV/A. Forces that are left would show in the differences of the stress

PHONON_FMAX = 1e-4  # eV/A. With ten times that, a soft mode may be off by 0.2 THz
DISPLACEMENT = 0.01  # A
SUPERCELL_LENGTH = 12.0  # A
TEMPERATURES_K = tuple(range(0, 1001, 100))

EVERY = 100  # steps of dynamics, from one frame to the next

IMAGES = 5  # of a band, between its ends

RELAXED_FILE = "relaxed.extxyz"
EVALUATED_FILE = "energies.extxyz"
ELASTIC_FILE = "elastic.json"
PHONON_FOLDER = "phonons"
FINAL_FILE = "final.extxyz"
BANDS_FILE = "bands.extxyz"

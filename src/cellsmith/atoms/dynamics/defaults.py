"""The defaults of dynamics. `--help` reads them, so import nothing."""

ENSEMBLES = ("nvt", "nve", "npt")
THERMOSTATS = ("langevin", "csvr", "nose-hoover")
BAROSTATS = ("isotropic", "anisotropic")
CELLS = ("auto", "free")

ENSEMBLE = "nvt"
THERMOSTAT = "langevin"
TEMPERATURE_K = 300.0
SEED = 0
SWAP_EVERY = 10  # steps, so that swaps add a tenth to the force calls

THERMOSTAT_TIME_FS = 100.0
# Friction slows diffusion: liquid argon's by half at 100 fs, and by a tenth at 1 ps. So Langevin's is as
# strong as the other thermostats only while a run comes to its temperature, and under a ramp.
LANGEVIN_TIME_FS = 1000.0
SETTLING_FS = 1000.0
BAROSTAT_TIME_FS = 500.0

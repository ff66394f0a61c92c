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
# Friction slows diffusion: liquid argon's by 30% even at 1 ps. So unless Langevin's time is given, it is this
# long once a run has settled, and stochastic rescaling, which does not slow diffusion, holds the temperature.
LANGEVIN_TIME_FS = 10_000.0
SETTLING_FS = 1000.0
BAROSTAT_TIME_FS = 500.0

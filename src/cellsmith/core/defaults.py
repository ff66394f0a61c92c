"""What every job takes unless it is told otherwise. The command line reads these without loading PyTorch."""

MODEL = "sevennet-0"
DEVICE = "auto"
PRECISION = "single"

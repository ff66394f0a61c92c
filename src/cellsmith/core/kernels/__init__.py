"""The kernel language, and its back ends for the CPU and for a GPU."""

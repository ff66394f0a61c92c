"""What atoms and voxels share: devices, the device loop, kernels, timers and output files."""

"""What atoms and voxels share: devices, the device loop, kernels, options and stored files."""

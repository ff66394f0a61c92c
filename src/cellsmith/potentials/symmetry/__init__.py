"""The symmetry that a structure has in one force call, found on the device, so that less is computed."""

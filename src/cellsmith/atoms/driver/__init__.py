"""Runs any method on a stream of structures, in batches on the device."""

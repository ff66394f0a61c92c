"""Readers that turn a model file into a `Network`, without running code from it."""

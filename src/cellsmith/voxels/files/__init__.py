"""Images to read, and fields to write."""

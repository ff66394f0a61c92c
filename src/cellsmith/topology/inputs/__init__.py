"""From what users give (options, targets, solids and starts) to checked settings."""

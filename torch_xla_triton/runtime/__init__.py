"""Finding and starting a PJRT plugin, and the cache of what it compiles."""

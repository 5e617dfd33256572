"""Finding and starting a PJRT plugin. Knows no Triton."""

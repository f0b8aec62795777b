"""Chapter 1: SRAM indexing and the ring-buffer conv1d."""

"""The opening chapter: programs, blocks, masks, bytes and clocks."""

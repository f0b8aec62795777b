"""Chapter 5: barriers."""

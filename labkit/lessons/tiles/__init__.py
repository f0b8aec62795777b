"""Chapter 3: block pointers."""

"""Chapter 2: gather copy."""

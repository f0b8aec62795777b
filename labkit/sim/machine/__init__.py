"""The simulated GPU that runs one launch: its programs, their schedule and their accesses."""

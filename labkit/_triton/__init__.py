"""Every use of Triton's private names. A new Triton needs work here, and nowhere else."""

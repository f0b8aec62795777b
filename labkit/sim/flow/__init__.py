"""Follows one output element back through the launches that made it, to the inputs."""

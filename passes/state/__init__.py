"""Models that are called step by step, with outputs that come back as inputs."""

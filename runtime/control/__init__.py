"""Control flow that the host decides."""

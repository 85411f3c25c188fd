"""The Python side of `etude-bench recipes`."""

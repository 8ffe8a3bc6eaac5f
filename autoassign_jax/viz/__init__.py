"""Pictures: boxes, assignment maps, curves and the run report."""

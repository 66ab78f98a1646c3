"""Graph × time: sums of a kernel on the vertices times a kernel in time."""

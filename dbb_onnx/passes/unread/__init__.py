"""Compute and copy only what is read. These lower the work and may add nodes, so they run as lowerings."""

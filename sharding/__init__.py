"""Several devices: the mesh, what is split over it, and several hosts."""

"""Numba loops over plain arrays. They are serial and release the GIL; callers bring the threads."""

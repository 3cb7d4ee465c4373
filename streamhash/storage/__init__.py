"""Files, Zarr groups and commits."""

"""Data sets: reading files as one, ingesting them into a store, and writing results."""

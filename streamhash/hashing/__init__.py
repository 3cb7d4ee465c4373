"""Rows to codes."""

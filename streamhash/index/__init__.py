"""Codes, stored and searched."""

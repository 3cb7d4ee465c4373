"""Any container as named rows that can be read a block at a time, and the checks of those blocks."""

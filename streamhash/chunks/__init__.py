"""Any array as blocks of rows, and work over those blocks within a memory budget."""

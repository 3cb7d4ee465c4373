"""One parser for each file format, and the rules that give arrays and columns their roles."""

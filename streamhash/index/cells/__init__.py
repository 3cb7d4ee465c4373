"""Cells: the codes of a whole store sorted by their nearest centre, so that a query reads and compares few of them.

Cells are derived from segments, and name those that they cover. A row counts through the cells only while its
segment is in the commit and has not deleted it, and every other segment is scanned. So no change has to update them.

`building` makes them: `centres` are learned from a sample, `sorting` brings each cell's rows together, and
`calibration` measures how far a search must go. `route` divides a query between the cells and the scan, `search` takes
it through the pages that the `directory` reads, and `answers` makes rows and votes of what it hits.
"""

"""Cells: the codes of a whole store sorted by their nearest centre, so that a query reads and compares few of them.

Cells are derived from segments, and name those that they cover. A row counts through the cells only while its
segment is in the commit and has not deleted it, and every other segment is scanned. So no change has to update them.

`build` makes them: `sort` learns the centres from a sample, and brings each cell's rows together as `pages`.
`search` takes a batch of queries through those, and makes rows and votes of what it hits.
"""

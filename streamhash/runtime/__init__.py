"""Where and how work runs: the memory budget, Dask graphs, executors, the cache, scratch files and progress."""

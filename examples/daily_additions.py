"""Keep a model up to date with the files in exports/ (see make_films.py). Running it again is harmless."""

from pathlib import Path

import streamhash as sh

first, *later = sorted(Path("exports").iterdir())
try:
    model = sh.load("films.zarr")
except FileNotFoundError:
    model = sh.fit_files(sh.RidgeHashLDL(), first, store="films.zarr", labels="stars_*", ids="film")

for path in later:
    # A file that the model has is skipped, and a film that comes again replaces its older row.
    added = model.add_files(path, replace=True)
    print(f"{path.name}: added {added.rows} rows")

model.compact()
model.vacuum(older_than="7d")
model.verify()
print(f"films.zarr holds {len(model.index_)} rows")

"""Keep a model up to date with the files in exports/ (see make_films.py). Running it again is harmless."""

from pathlib import Path

import streamhash as sh

first, *later = sorted(Path("exports").iterdir())
try:
    model = sh.load("films.zarr")
except FileNotFoundError:
    data = sh.read(first, labels="stars_*", ids="film")
    model = sh.RidgeHashLDL().fit(data.features, data.labels, ids=data.ids, store="films.zarr")

for path in later:
    data = sh.read(path, labels="stars_*", ids="film")
    # The key makes a rerun do nothing, and a film that comes again replaces its older row.
    added = model.add(data.features, data.labels, ids=data.ids, key=path.name, replace=True)
    print(f"{path.name}: added {added} rows")

model.compact()
model.vacuum(older_than="7d")
model.verify()
print(f"films.zarr holds {len(model.index_)} rows")

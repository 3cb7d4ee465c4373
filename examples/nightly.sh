#!/usr/bin/env bash
# Take in whatever is new in exports/, and predict for new.csv (see make_films.py). It can be rerun at any point.
set -euo pipefail

streamhash ingest exports --labels 'stars_*' --ids film --to nightly-data.zarr
if streamhash info nightly-model.zarr > /dev/null 2>&1; then
    streamhash add nightly-model.zarr nightly-data.zarr
else
    streamhash fit nightly-data.zarr --to nightly-model.zarr
fi
streamhash vacuum nightly-model.zarr --older-than 7d
streamhash predict nightly-model.zarr new.csv --to nightly.parquet --overwrite

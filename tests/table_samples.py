"""A raw table with every kind of column, and the ways of saving it."""

import numpy as np
import pandas as pd
import polars as pl

OPTIONS = {"labels": "stars_*", "ids": "film", "text": "title", "categories": "rating", "missing": "fill"}
WORDS = ["night", "Liebe", "été", "война", "東京", "नमस्ते", "🙂", 'the "end", at last', "two\nlines"]


def make_films(n=120, seed=0):
    """The first word of the title decides the favourite label."""
    random = np.random.default_rng(seed)
    first, second = random.integers(len(WORDS), size=(2, n))
    films = pd.DataFrame(
        {
            "film": np.arange(n) + 1000 * seed,
            "title": [f"{WORDS[a]} {WORDS[a]} {b}" for a, b in zip(first, second, strict=True)],
            "length": random.integers(60, 180, n),
            "rating": random.choice(np.array(["PG", "R", "007", None], object), n),
            "budget": np.where(random.random(n) < 0.6, np.nan, random.integers(0, 5, n) * 1e6),
        }
    )
    films[["stars_1", "stars_2", "stars_3"]] = 1 + 20 * np.eye(3, dtype=int)[first % 3]
    return films


FORMS = ["csv", "tsv.gz", "parquet", "jsonl", "pandas", "polars", "arrow"]


def saved(frame, form, folder, name="rows"):
    """Return a frame as another library's, or the path of a file with it."""
    if form == "pandas":
        return frame
    if form in ("polars", "arrow"):
        return pl.from_pandas(frame) if form == "polars" else pl.from_pandas(frame).to_arrow()
    folder.mkdir(exist_ok=True, parents=True)
    path = folder / f"{name}.{form}"
    if form == "parquet":
        frame.to_parquet(path, index=False, row_group_size=50)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, sep="," if form == "csv" else "\t")
    return path


def matrix(lazy):
    return lazy.compute(scheduler="synchronous")


def assert_same_rows(first, second):
    assert (matrix(first.features) != matrix(second.features)).sum() == 0
    for role in ("labels", "ids", "weights"):
        one, other = getattr(first, role), getattr(second, role)
        assert (one is None) == (other is None)
        assert one is None or matrix(one).tolist() == matrix(other).tolist()
    assert (first.label_names, first.column_options) == (second.label_names, second.column_options)

"""Predict how ten people would rate a word, from −4 (negative) to +4 (positive), from its spelling alone.

The ratings are those collected by C.J. Hutto and Eric Gilbert for VADER (MIT licence), and come with the
vaderSentiment package: https://github.com/cjhutto/vaderSentiment
"""

import json
import tempfile
from importlib.resources import files
from pathlib import Path

import h5py
import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

import streamhash as sh

SHOWN = ["cheerful", "gloomy", "friendliness"]

lines = (files("vaderSentiment") / "vader_lexicon.txt").read_text(encoding="utf-8").splitlines()
words = np.array([line.split("\t")[0] for line in lines], object)
votes = np.array([np.bincount(np.add(json.loads(line.split("\t")[3]), 4), minlength=9) for line in lines])
spelling = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 5), n_features=2**13, dtype=np.float32)
held_out = (np.random.default_rng(0).random(len(words)) < 0.1) | np.isin(words, SHOWN)

with tempfile.TemporaryDirectory() as folder:
    # Stand in for data that is already on disk.
    with h5py.File(Path(folder, "words.h5"), "w") as file:
        features = spelling.transform(words[~held_out])
        for part in ("data", "indices", "indptr"):
            file[f"features/{part}"] = getattr(features, part)
        file["features"].attrs["shape"] = features.shape
        file["labels"] = votes[~held_out]
        file["ids"] = words[~held_out]

    data = sh.read(Path(folder, "words.h5"))
    print(f"Fitting on {data.features.shape[0]} words. The first run also compiles the kernels.\n")
    sh.BCLDL(n_bits=128, n_neighbors=20).fit(data.features, data.labels, ids=data.ids, store=Path(folder, "words.zarr"))

    model = sh.load(Path(folder, "words.zarr"))
    queries = spelling.transform(SHOWN)
    print(f"{'rating':14}" + "".join(f"{rating:+5}" for rating in range(-4, 5)) + "   nearest words")
    for word, shares, nearest in zip(SHOWN, model.predict(queries), model.kneighbors(queries, 3)[1], strict=True):
        print(f"{word:14}" + "".join(f"{share:5.0%}" for share in shares) + "   " + ", ".join(nearest))

    predicted = model.predict(spelling.transform(words[held_out]))
    mean = np.broadcast_to(votes[~held_out].mean(axis=0), predicted.shape)
    print(f"\nChebyshev distance on {held_out.sum()} held-out words (lower is better):")
    print(f"  streamhash      {sh.metrics.chebyshev(votes[held_out], predicted):.3f}")
    print(f"  always the mean {sh.metrics.chebyshev(votes[held_out], mean):.3f}")

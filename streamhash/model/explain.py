"""Take predictions apart into the network's part, those of the nearest stored rows, and that of the others."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from streamhash.arrays.blocks import as_dense
from streamhash.arrays.labels import best_labels
from streamhash.encoders.base import Encoded
from streamhash.encoders.neural import NeuralHash
from streamhash.index.rows import weighted_labels
from streamhash.index.search import serials_query
from streamhash.index.votes import totals_query
from streamhash.model.corrections import SHARE, corrections_of
from streamhash.model.heads import Head, listed_vote
from streamhash.runtime.budget import batches
from streamhash.schema import FEW_LABELS, STRING, unused_name
from streamhash.storage.snapshot import Snapshot

CORRECTION, NETWORK, NEIGHBOR, OTHERS = "correction", "network", "neighbor", "other neighbors"
COLUMNS = ["row", "source", "id", "distance", "weight"]

_STRONGEST = 5  # of many labels, an entry names only so many


def explain(
    snapshot: Snapshot, head: Head, network: NeuralHash, k: int, recall: float, n_listed: int, queries: Encoded
) -> pd.DataFrame:
    """Explain the predictions from k neighbours, and list the nearest `n_listed` of those."""
    schema, k, n_listed = snapshot.schema, min(k, snapshot.size), min(k, snapshot.size, n_listed)
    n_totals = 0 if snapshot.manifest.has_sparse_labels else snapshot.manifest.n_bits
    names, parts = schema.label_names or [f"label_{one}" for one in range(schema.n_labels)], list[pd.DataFrame]()

    def add(rows: np.ndarray, source: str, weights: np.ndarray, labels: np.ndarray, *stored: np.ndarray) -> None:
        """Add entries. Those of stored rows come with their serial numbers and their distances."""
        ids, distances = (snapshot.ids_of(stored[0]), stored[1]) if stored else [[None] * len(rows)] * 2
        ids = pd.array(ids, "string" if schema.id_kind == STRING else "Int64")
        columns = [batch.start + rows, np.full(len(rows), source), ids, pd.array(distances, "Int64"), weights]
        parts.append(pd.DataFrame(dict(zip(COLUMNS, columns, strict=True))).join(_labels(labels, names)))

    for batch in batches(queries.shape[0], (n_totals + 2 + n_listed) * (schema.n_labels + 2)):
        rows = queries[batch]
        assert rows.prediction is not None
        numbers, predictions = np.arange(rows.shape[0]), network.probabilities(rows.prediction, schema.n_labels)
        if not k or not len(numbers):
            add(numbers, NETWORK, np.ones(len(numbers)), predictions)
            continue
        found = serials_query(snapshot, k, recall=recall).answer(rows.codes)
        distances, serials = (array[:, :n_listed] for array in found)
        if rows.margins is not None or snapshot.manifest.has_sparse_labels:
            listing, shares = listed_vote(snapshot, head, rows, *found)
            unlisted = shares * (np.arange(shares.shape[1]) >= n_listed)
            listed, rest = shares[:, :n_listed], np.c_[as_dense(listing.sums(unlisted)), unlisted.sum(axis=1)]
        else:
            (totals,) = totals_query(snapshot, k, recall).answer(rows.codes)
            listed, rest = _shares_in_totals(snapshot, head, k, totals, distances, serials)
        (decided, deciding), left = corrections_of(snapshot, rows.codes), np.ones(len(numbers))
        left[decided] = 1 - SHARE
        others, owners, serials = np.flatnonzero(rest[:, -1] > 0), np.repeat(numbers, n_listed), serials.ravel()
        add(decided, CORRECTION, np.full(len(decided), SHARE), snapshot.take("labels", deciding), deciding, 0 * decided)
        add(numbers, NETWORK, left * (1 - listed.sum(axis=1) - rest[:, -1]), predictions)
        weights = left[owners] * listed.ravel()
        add(owners, NEIGHBOR, weights, snapshot.take("labels", serials), serials, distances.ravel())
        add(others, OTHERS, (left * rest[:, -1])[others], rest[others, :-1] / rest[others, -1:])
    return pd.concat(parts, ignore_index=True).sort_values("row", kind="stable", ignore_index=True)


def _labels(degrees: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
    if len(names) <= FEW_LABELS:
        columns: list[str] = []
        for name in names:  # a label may be called "weight", say
            columns.append(unused_name(name, COLUMNS + columns, "label_"))
        return pd.DataFrame(degrees, columns=columns)
    strongest = best_labels(degrees, _STRONGEST)
    rounded = np.take_along_axis(degrees, strongest, axis=1).round(3).tolist()
    pairs = map(zip, strongest.tolist(), rounded)
    cells = [{names[label]: degree for label, degree in own if degree} for own in pairs]
    return pd.DataFrame({"labels": pd.Series(cells, dtype=object)})


def _shares_in_totals(
    snapshot: Snapshot, head: Head, k: int, totals: np.ndarray, distances: np.ndarray, serials: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the share of each listed neighbour, and the labels of the others by their shares, then their sum."""
    by_distance, owners = head.weights(totals[:, :, 0], k), np.indices(serials.shape)[0]
    by_distance = by_distance / (1 + (by_distance * totals[:, :, -1]).sum(axis=1, keepdims=True))
    weights = snapshot.take("weights", serials)
    votes = weighted_labels(snapshot.take("labels", serials.ravel()), weights.ravel())
    np.subtract.at(totals, (owners.ravel(), distances.ravel()), np.column_stack([np.ones(serials.size), votes]))
    totals[totals[:, :, 0] <= 0] = 0  # what rounding has left where every row is listed
    return weights * by_distance[owners, distances], np.einsum("qd,qdv->qv", by_distance, totals[:, :, 1:].clip(0))

"""Files of rows that are known by their numbers, for the tests of a data set that changes and of its models."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

import streamhash as sh

FEATURES, LABELS = ["a", "b", "c", "d"], ["label_x", "label_y", "label_z"]


def make_rows(ids, version=0):
    """A frame whose values follow from each id and the version. The labels are counts that the features predict."""
    features = np.array([np.random.default_rng([version, *str(one).encode()]).normal(size=4) for one in ids])
    features = features.reshape(-1, 4)
    frame = pd.DataFrame(np.hstack([features, np.round(10 * np.exp(features[:, :3])) + 1]), columns=FEATURES + LABELS)
    return frame.assign(id=list(ids))


def make_bag_rows(ids, version=0):
    """A frame with two or three rows for each bag. A bag has a label if some row has much of one feature."""
    rows = make_rows([f"{one}/{row}" for one in ids for row in range(2 + sum(str(one).encode()) % 2)], version)
    owners = {str(one): one for one in ids}
    rows["bag"] = [owners[name.rpartition("/")[0]] for name in rows.pop("id")]
    rows[LABELS] = (rows.groupby("bag")[FEATURES[:3]].transform("max") > 0.7).astype(int).to_numpy()
    return rows


def as_dict(frame):
    return dict(zip(frame["id"], frame[FEATURES + LABELS].to_numpy().tolist(), strict=True))


class Shop:
    """A folder for files, with the places of a data set and of a model."""

    def __init__(self, folder, stores=None):
        self.folder, self._numbers = Path(folder), itertools.count()
        self.data, self.model = f"{stores or folder}/data", f"{stores or folder}/model"

    def file(self, frame, suffix="parquet"):
        path = self.folder / f"file-{next(self._numbers)}.{suffix}"
        frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path, index=False)
        return path

    def ingest(self, frame, **options):
        return sh.ingest(self.file(frame), self.data, **options)

    def correct(self, frame):
        return self.ingest(frame[["id", *LABELS]], replace=True)

    def delete(self, ids):
        return sh.read(self.data).delete(ids)

    def fit(self, estimator=None, **options):
        return sh.fit_files(estimator or sh.BCLDL(n_bits=20, n_neighbors=3), self.data, store=self.model, **options)

    def stored(self):
        """The data set's rows by their ids, none of which may come twice."""
        data = sh.read(self.data)
        ids, features, labels = (np.asarray(array) for array in (data.ids, data.features, data.labels))
        assert len(set(ids)) == len(ids)
        return dict(zip(ids.tolist(), np.hstack([features, labels]).tolist(), strict=True))

    def commits(self):
        return [sh.StoreHandle(store).info()["commit"] for store in (self.data, self.model)]


def held_ids(model):
    size = len(model.index_)
    return sorted(model.kneighbors(np.zeros((1, model.n_features_in_)), size)[1][0].tolist()) if size else []


def assert_holds(model, expected):
    """The model has each of the expected rows once, with its code and its labels, and no other row."""
    assert held_ids(model) == sorted(expected)
    if expected:
        values, (codes, labels) = np.array(list(expected.values())), model.get(list(expected))
        np.testing.assert_array_equal(codes, model.transform(values[:, :4]))
        np.testing.assert_allclose(labels, values[:, 4:] / values[:, 4:].sum(axis=1, keepdims=True))


def add_alone(model, frame, **options):
    return model.add(frame[FEATURES], frame[LABELS], ids=frame["id"].tolist(), **options)

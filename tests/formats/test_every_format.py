import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from format_samples import read, write_modern_mat
from oracles import make_bags, make_data
from scipy import sparse

import streamhash as sh


@pytest.mark.slow
def test_every_format_gives_the_same_predictions(tmp_path):
    X, y = make_data()
    frame = pd.concat([pd.DataFrame(X).add_prefix("f"), pd.DataFrame(y).add_prefix("label_")], axis=1)
    frame.to_csv(tmp_path / "a.tsv", sep="\t")
    frame.to_parquet(tmp_path / "b.parquet", row_group_size=70)
    pq.write_table(
        pa.table({"embedding": pa.FixedSizeListArray.from_arrays(X.ravel(), 12), "y": list(y)}), tmp_path / "c.pq"
    )
    header = (
        "@relation 'made up: -C -4'\n% a comment\n"
        + "".join(f"@ATTRIBUTE '{name}' REAL\n" for name in frame)
        + "@data\n"
    )
    (tmp_path / "d.arff").write_text(header + frame.to_csv(header=False, index=False))
    rows = ["{" + ", ".join(f"{place} {value}" for place, value in enumerate(row)) + "}\n" for row in frame.to_numpy()]
    (tmp_path / "e.arff").write_text(header + "".join(rows))
    write_modern_mat(tmp_path / "f.mat", X=X, Y=y)
    expected = sh.BCLDL().fit(X, y).predict(X)
    for path in sorted(tmp_path.iterdir()):
        for data in (sh.read(path), sh.ingest(path, tmp_path / f"{path.stem}.zarr")):
            np.testing.assert_allclose(sh.BCLDL().fit(data.features, data.labels).predict(data.features), expected)
            assert sparse.issparse(data.features.compute()) == (path.name == "e.arff")


def test_bags_in_every_format(tmp_path):
    bags, labels = make_bags(30)
    sizes = [len(bag) for bag in bags]
    frame = pd.DataFrame(np.vstack(bags)).add_prefix("f").assign(bag=np.repeat([f"b{bag}" for bag in range(30)], sizes))
    frame[["label a", "label b", "label c"]] = labels.repeat(sizes, axis=0)
    frame = frame.iloc[np.argsort(frame.groupby("bag").cumcount().to_numpy(), kind="stable")]
    frame.to_csv(tmp_path / "a.csv")
    (tmp_path / "b").mkdir()
    frame[:40].to_parquet(tmp_path / "b/1.parquet")
    frame[40:].to_parquet(tmp_path / "b/2.parquet")
    scipy.io.savemat(tmp_path / "c.mat", {"bags": np.array([*bags, None], object)[:-1], "targets": 2 * labels.T - 1})
    write_modern_mat(tmp_path / "d.mat", bags=bags, labels=labels)
    np.savez(tmp_path / "e.npz", instances=np.vstack(bags), offsets=np.cumsum([0, *sizes]), y=labels)
    for path in sorted(tmp_path.iterdir()):
        for data in (sh.read(path), sh.ingest(path, tmp_path / f"{path.stem}.zarr")):
            assert [len(bag) for bag in data.features] == sizes
            np.testing.assert_array_equal(data.features.instances, np.vstack(bags))
            np.testing.assert_array_equal(data.labels, labels)
    frame[:1].to_parquet(tmp_path / "b/3.parquet")
    with pytest.raises(ValueError, match="already has the bag 'b0'"):
        sh.ingest(tmp_path / "b", tmp_path / "b.zarr")
    with pytest.raises(ValueError, match=r"bag '1' in .* different labels"):
        read(tmp_path, "bag,f,label\n1,0.5,1\n1,0.7,0\n")


@pytest.mark.parametrize(
    ("name", "options", "features", "labels"),
    [
        ("ldl/SBU_3DFE.mat", {}, (2500, 243), 6),
        ("ldl/Movie.mat", {}, (7755, 1869), 5),
        ("ldl/emotion6.mat", {}, (1980, 168), 7),
        ("ldl/Yeast_heat.mat", {}, (2465, 24), 6),
        ("ldl/sentiment_votes.h5", {}, (23703, 384), 9),
        ("miml/scene.mat", {}, (2000, 18000, 15), 5),
        ("miml/reuters.arff", {}, (2000, 7119, 243), 7),
        ("formats/meka_Music.arff", {}, (592, 71), 6),
        ("formats/mulan_medical.arff", {}, (978, 1449), 45),
        ("formats/weka_musk1.arff", {}, (92, 476, 166), 1),
        ("formats/miml_birds.csv", {}, (257, 2062, 38), 19),
        (
            "formats/goodbooks_books.csv",
            {"features": "books_count,average_rating", "labels": "ratings_?"},
            (10000, 2),
            5,
        ),
    ],
)
@pytest.mark.slow
def test_the_reference_data(shared, name, options, features, labels):
    data = sh.read(shared / name, **options)
    found = (len(data.features), *data.features.instances.shape) if len(features) == 3 else data.features.shape
    assert (found, data.labels.compute().shape) == (features, (features[0], labels))
    if "medical" in name:
        assert all(label.startswith("Class-") for label in data.label_names)


@pytest.mark.slow
def test_scene_is_the_same_in_both_formats(shared):
    mat, arff = (sh.read(shared / "miml" / f"scene.{ending}") for ending in ("mat", "arff"))
    np.testing.assert_allclose(mat.features.instances, arff.features.instances)
    np.testing.assert_array_equal(mat.features.offsets, arff.features.offsets)
    np.testing.assert_array_equal(mat.labels, arff.labels)
    assert mat.label_names == arff.label_names

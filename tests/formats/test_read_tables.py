import bz2
import gzip
import lzma
import warnings

import dask
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from oracles import make_bags, make_data
from scipy import sparse

import streamhash as sh

CLEAN = "film,length,year,stars_1,stars_2\n9007199254740993,1.5,1999,3,1\n7,-20,2004,0,2\n12,3e2,1970,5,5\n"
FEATURES, LABELS, IDS = [[1.5, 1999], [-20, 2004], [300, 1970]], [[3, 1], [0, 2], [5, 5]], [2**53 + 1, 7, 12]
NAMES = {"labels": "stars_*", "ids": "film"}


def read(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return sh.read(tmp_path / name, **options)


def assert_films(data):
    assert [np.asarray(array).tolist() for array in (data.features, data.labels, data.ids)] == [FEATURES, LABELS, IDS]
    assert [name.lower() for name in data.feature_names + data.label_names] == ["length", "year", "stars_1", "stars_2"]


def each_line(change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(CLEAN.splitlines()))


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": ("Films\n" + CLEAN).replace("\n", "\r\r\n"),
    "cr after the title": "Films\r" + CLEAN,
    "bom": "\ufeff" + CLEAN,
    "spaces": each_line(lambda _, line: f" {line.replace(',', ' , ')} "),
    "quotes": each_line(lambda _, line: '"' + line.replace(",", '", "') + '"'),
    "upper case": CLEAN.upper(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Films, as exported\n\n" + CLEAN,
    "padded title": "Films;;;;\n2026;;;;\n" + CLEAN.replace(",", ";"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing on rows": each_line(lambda number, line: line + "," * (number > 0)),
    "trailing on header": each_line(lambda number, line: line + "," * (number == 0)),
    "no last newline": CLEAN.strip(),
    "pandas index": each_line(lambda number, line: f"{number - 1 if number else ''},{line}"),
    "index saved twice": each_line(lambda number, line: f"{number or ''},{number or 'Unnamed: 0'},{line}"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it(tmp_path, way):
    assert_films(read(tmp_path, SAVED[way], **NAMES))


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_tables(tmp_path, ending, compress):
    assert_films(read(tmp_path, compress(CLEAN.encode()), f"table.csv.{ending}", **NAMES))
    with pytest.raises(ValueError, match="cut short"):
        read(tmp_path, compress(CLEAN.encode())[:-9], f"table.csv.{ending}", **NAMES)


NOTED = each_line(lambda number, line: line + [",note", ',"café,\nand more"', ',5" disk', ","][number])


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (
            CLEAN.replace(",", ";").replace("1.5", "1,5"),
            "line 2, column 'length': '1,5' .* decimal=','",
            {"decimal": ","},
        ),
        (CLEAN.replace("1999", '"1,999"'), "line 2, column 'year': '1,999' .* thousands=','", {"thousands": ","}),
        (
            CLEAN.replace(",", ";").replace("1.5", "1,5").replace("1999", "1.999").replace("2004", "2.004"),
            "thousands='.'",
            {"thousands": "."},
        ),
        (CLEAN.encode("utf-16"), "encoding='utf-16'", {"encoding": "utf-16"}),
        (("Résumé\n" + CLEAN).encode("cp1252"), "line 1 is not UTF-8 .* encoding=", {"encoding": "cp1252"}),
        (NOTED, "line 2, column 'note': 'café.* features=", {"features": ["length", "year"]}),
    ],
)
def test_a_message_names_the_option_that_settles_it(tmp_path, content, message, options):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, **NAMES)
    assert_films(read(tmp_path, content, **NAMES, **options))


BAD_ROWS = {
    "5,,1,1,1": "column 'length': the cell is empty",
    "5,1,NaN,1,1": "column 'year': nan",
    "5,1_0,1,1,1": "column 'length': '1_0'",
    "5,1,1,-1,3": "column 'stars_1': -1 is negative",
    "5,1,1,0,0": "labels sum to",
    ",1,1,1,1": "column 'film': the cell is empty",
    "5,1,1,1": "4 cells, but the header has 5",
    "5,1,5,1,1,1": "6 cells, but the header has 5",
}


@pytest.mark.parametrize("row", BAD_ROWS)
def test_a_bad_row_stops_the_run_or_is_reported(tmp_path, row):
    content = CLEAN.replace("\n7,", f"\n\n{row}\n7,")
    with pytest.raises(ValueError, match=f"table.csv line 4.*{BAD_ROWS[row]}.*skip_bad_rows"):
        read(tmp_path, content, **NAMES)
    with pytest.warns(UserWarning, match=f"Dropped 1 bad row:\n.*line 4.*{BAD_ROWS[row]}"):
        assert_films(read(tmp_path, content, **NAMES, skip_bad_rows=True))


def test_a_row_of_totals_is_not_data(tmp_path):
    content = CLEAN + "0,281.5,5973,8,8\n\n"
    with pytest.raises(ValueError, match="row 4, the last, holds the totals"):
        read(tmp_path, content, **NAMES)
    with pytest.warns(UserWarning, match="totals"):
        assert_films(read(tmp_path, content, **NAMES, skip_bad_rows=True))


def test_a_truth_table_has_no_totals(tmp_path):
    assert read(tmp_path, "a,b\n0,0\n0,1\n1,0\n1,1\n").features.shape == (4, 2)


def test_ids_labels_and_indexes_are_features_only_if_named(tmp_path):
    content = "id,a,label_1\n7,2,3\n"
    assert read(tmp_path, content, features="*").feature_names == ["a"]
    assert read(tmp_path, content, features="id,a").feature_names == ["id", "a"]
    pd.DataFrame({"sku": [5, 1, 70], "a": [1, 2, 3]}).set_index("sku").to_parquet(tmp_path / "shop.parquet")
    assert sh.read(tmp_path / "shop.parquet").feature_names == ["a"]


def test_slicing_that_loses_a_needed_order_is_refused(tmp_path):
    data = read(tmp_path, CLEAN, **NAMES)
    model = sh.BCLDL().fit(data.features, data.labels)
    with pytest.raises(ValueError, match=r"not the model's, in its order.*features=list"):
        model.predict(read(tmp_path, CLEAN, features=["year", "length"]).features[:2])
    turned = read(tmp_path, CLEAN, **NAMES | {"labels": data.label_names[::-1]})
    with pytest.raises(ValueError, match=r"labels=model\.label_names_"):
        model.add(turned.features[:2], turned.labels[:2], ids=turned.ids[:2])
    assert len(model.index_) == len(data.labels)


def test_lazy_predictions_keep_the_names_of_their_labels(tmp_path):
    data = read(tmp_path, CLEAN, **NAMES)
    model = sh.BCLDL(n_neighbors=1).fit(data.features, data.labels)
    turned, predicted = (
        read(tmp_path, CLEAN, **NAMES | {"labels": data.label_names[::-1]}),
        model.predict(data.features),
    )
    expected = sh.metrics.chebyshev(np.asarray(data.labels), np.asarray(predicted))
    assert sh.metrics.chebyshev(turned.labels, predicted) == pytest.approx(expected)
    assert sh.metrics.chebyshev(np.asarray(turned.labels), predicted) != pytest.approx(expected)
    sh.write(tmp_path / "out.parquet", predicted)
    assert list(pd.read_parquet(tmp_path / "out.parquet")) == data.label_names
    other = sh.BCLDL().fit(turned.features, turned.labels)
    other.add(data.features, predicted)
    np.testing.assert_allclose(other.get(len(predicted))[1], np.asarray(predicted)[0, ::-1])


@pytest.mark.parametrize("name", ["text_id", "Film ID", "userId"])
def test_a_feature_that_is_named_like_an_id_gets_a_warning(tmp_path, name):
    content = f"{name},humid,label_1\n7,2,3\n"
    with pytest.warns(UserWarning, match=f"pass ids='{name}'"):
        read(tmp_path, content)
    with warnings.catch_warnings(action="error"):
        assert read(tmp_path, content, ids=name).feature_names == ["humid"]
        assert read(tmp_path, content, features="*").feature_names == [name, "humid"]


def test_columns_beside_an_embedding_are_listed(tmp_path):
    pd.DataFrame({"text": ["a"], "embedding": [[1.0, 2.0]]}).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match=r"are features: text, embedding\..*ids="):
        sh.read(tmp_path / "rows.parquet")


def test_a_large_row_group_is_decoded_once(tmp_path, monkeypatch):
    X, starts, batches = make_data(30_000)[0], [], pq.ParquetFile.iter_batches
    pd.DataFrame(X).add_prefix("f").to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *args: starts.append(1) or batches(*args))
    with dask.config.set({"streamhash.memory": "4MB", "num_workers": 1}):
        sh.write(tmp_path / "copy.npy", sh.read(tmp_path / "rows.parquet").features)
    np.testing.assert_array_equal(np.load(tmp_path / "copy.npy"), X)
    assert len(starts) <= 2


def test_late_surprises_are_not_misread(tmp_path):
    start = "id,a,b\n" + "1,1,2\n" * 400_000
    assert np.asarray(read(tmp_path, start + "2,1.5,2\n").features)[-1].tolist() == [1.5, 2]
    with pytest.raises(ValueError, match="line 400002, column 'b': 'x'"):
        read(tmp_path, start + "2,1,x\n")
    with pytest.raises(ValueError, match=r"line 400002, column 'id': '007'.*text_ids=True"):
        read(tmp_path, start + "007,1,2\n")
    assert np.asarray(read(tmp_path, "id,a\n007,1\n7,2\n").ids).tolist() == ["007", "7"]


def test_a_missing_header_costs_no_row(tmp_path):
    rows = CLEAN.split("\n", 1)[1]
    for content in (rows, rows.replace("7,", "x,")):
        with pytest.raises(ValueError, match=r"line 1 looks like data.*header=False"):
            read(tmp_path, content)
    assert np.asarray(read(tmp_path, rows, header=False, features=["1", "2"]).features).tolist() == FEATURES
    assert read(tmp_path, pd.DataFrame(FEATURES).to_csv()).feature_names == ["0", "1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,a,b\n1,2,3\n", "2 columns named 'a'"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "names no column 3.*decimal commas"),
        ('a,b,note\n1,2,"open\n3,4,x\n', "line 2 opens a quote"),
        ("a" + ",a" * 200_000 + "\n", "limit is 200,000"),
        ("a,b\n" + "1" * (33 << 20), "line 2 is longer than the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_tables_that_are_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, features=["a", "b"])


def test_later_files_are_matched_by_name(tmp_path):
    frame = pd.read_csv(pa.BufferReader(CLEAN.encode()))
    (tmp_path / "00.csv").touch()
    (tmp_path / "v2.5").mkdir()
    frame[:0].to_csv(tmp_path / "0.csv", index=False)
    frame[:1].to_csv(tmp_path / "1.csv", index=False)
    frame[1:2].iloc[:, ::-1].assign(note="text").rename(columns=str.upper).to_csv(tmp_path / "2.csv", sep=";")
    frame[2:].iloc[:, ::-1].set_axis([99]).to_parquet(tmp_path / "v2.5" / "3.parquet")
    (tmp_path / "latest.csv").symlink_to(tmp_path / "1.csv")
    assert_films(sh.read(tmp_path, **NAMES))
    frame.drop(columns="year").to_csv(tmp_path / "4.csv")
    with pytest.raises(ValueError, match=r"4\.csv has nothing named 'year'"):
        sh.read(tmp_path, **NAMES)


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


def write_modern_mat(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:

        def put(name, value):
            cell = isinstance(value, list)
            data = (
                np.array([[put(f"#refs#/{at}", item).ref for at, item in enumerate(value)]], h5py.ref_dtype)
                if cell
                else value.T
            )
            file.create_dataset(name, data=data).attrs["MATLAB_class"] = np.bytes_("cell" if cell else "double")
            return file[name]

        for name, value in arrays.items():
            put(name, value)


def test_bad_parquet_rows(tmp_path):
    table = {"id": ["a", "b", None, "d", "e"], "X": [[1.0, 2], [3], [5, 6], [7, float("inf")], [9, 10]]}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet", row_group_size=2)
    data = sh.read(tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match=r"rows\.parquet row 1, column 'X': the list has 1 values, not 2"):
        data.features.compute()
    with pytest.warns(UserWarning, match="Dropped 3"):
        data = sh.read(tmp_path / "rows.parquet", skip_bad_rows=True)
    assert (np.asarray(data.ids).tolist(), np.asarray(data.features).tolist()) == (["a", "e"], [[1, 2], [9, 10]])
    pq.write_table(pa.table({"a": [1], "city": ["Oslo"]}), tmp_path / "text.parquet")
    with pytest.raises(ValueError, match="'city' holds string"):
        sh.read(tmp_path / "text.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "text.parquet").read_bytes()[:-5])
    with pytest.raises(ValueError, match="not a whole Parquet"):
        sh.read(tmp_path / "cut.parquet")


def test_arff_details(tmp_path):
    header = "@relation r\n@attribute 'a b' numeric\n@attribute sign {-1,1}\n"
    header += "@attribute id string\n@attribute class {0,1}\n@data\n"
    data = read(tmp_path, header + "{0 2.5, 2 'x, \\'y', 3 1}\n{1 1,2 z}\n", "rows.arff")
    assert (data.features.compute().toarray().tolist(), np.asarray(data.ids).tolist()) == (
        [[2.5, -1], [0, 1]],
        ["x, 'y", "z"],
    )
    assert (data.feature_names, data.label_names) == (["a b", "sign"], ["class"])
    for row, message in {
        "?,1,x,1": "line 7, column 'a b': '\\?'",
        "1,1": "2 values",
        "{9 1}": "indices below 4",
    }.items():
        with pytest.raises(ValueError, match=message):
            read(tmp_path, header + row, "rows.arff")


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
def test_the_reference_data(shared, name, options, features, labels):
    data = sh.read(shared / name, **options)
    found = (len(data.features), *data.features.instances.shape) if len(features) == 3 else data.features.shape
    assert (found, data.labels.compute().shape) == (features, (features[0], labels))
    if "medical" in name:
        assert all(label.startswith("Class-") for label in data.label_names)


def test_scene_is_the_same_in_both_formats(shared):
    mat, arff = (sh.read(shared / "miml" / f"scene.{ending}") for ending in ("mat", "arff"))
    np.testing.assert_allclose(mat.features.instances, arff.features.instances)
    np.testing.assert_array_equal(mat.features.offsets, arff.features.offsets)
    np.testing.assert_array_equal(mat.labels, arff.labels)
    assert mat.label_names == arff.label_names


def test_real_matlab_73_files(shared):
    path = shared / "formats" / "mat73_testfile1.mat"
    assert np.asarray(sh.read(path, features="data.arr_two_three").features).tolist() == [[1, 2], [3, 4], [5, 6]]
    matrix = sh.read(path, features="data.sparse_").features.compute()
    assert (matrix.shape, matrix.nnz) == ((10, 8), 2)
    assert sh.read(path, features="data.struct_.test").features.shape == (1, 4)
    assert sh.read(path.with_stem("mat73_testfile13")).features.compute().toarray().tolist() == [[0] * 3] * 2
    np.testing.assert_allclose(
        sh.read(path.with_stem("scipy_testhdf5_7.4_GLNX86")).features, [np.arange(9) * np.pi / 4]
    )


def test_absurd_sizes_and_nesting(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("X", (10**15, 9), "f4", chunks=(9, 9))
    with h5py.File(tmp_path / "loop.h5", "w") as file:
        file["a"] = file["b"] = file["/"]
    for name, message in {"huge.h5": "beyond the limits", "loop.h5": "more than 32 deep"}.items():
        with pytest.raises(ValueError, match=message):
            sh.read(tmp_path / name)

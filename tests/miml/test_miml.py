import pickle

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from oracles import bag_distance, hamming, make_bags
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import streamhash as sh
from streamhash.arrays.readers import ArrayReader
from streamhash.data.bags import as_bag_reader
from streamhash.encoders.linear import cut_along, orthogonal_directions
from streamhash.encoders.mimlh import learn
from streamhash.encoders.mimlh.stages import CodeDistances, FloatDistances
from streamhash.learning.landmarks import Landmarks
from streamhash.runtime.budget import Budget

BAGS, LABELS = make_bags(160)
TEST_BAGS, TEST_LABELS = make_bags(60, seed=1)
INSTANCES, OFFSETS = np.vstack(BAGS), np.cumsum([0, *map(len, BAGS)])
VARIANTS = [
    {"hashing": hashing, "learner": learner, "embed_labels": embed, "n_hashes": 50}
    for hashing in ("instance", "bag", None)
    for learner in ("nn", "svm")
    for embed in (False, True)
]


def block(bags):
    return as_bag_reader(bags).read(0, len(bags))


def test_the_worked_example_of_wta():
    row, permutations = [[10, 5, 2, 6, 12, 3]], [[1, 4, 2, 5, 0, 3], [4, 5, 2, 0, 1, 3]]
    hasher = sh.WTAHasher(permutations=permutations).fit(row)
    assert hasher.symbols([*row, [7] * 6]).tolist() == [[1, 0], [0, 0]]
    assert hasher.transform(row).tolist() == [[0b0001_0010]]
    assert sh.WTAHasher(permutations=permutations, encoding="compact").fit_transform(row).tolist() == [[0b00_01]]


@pytest.mark.parametrize("window", [2, 3, 7])
def test_wta_codes_count_differing_symbols(window):
    X = INSTANCES[:80]
    hasher = sh.WTAHasher(n_hashes=37, window=window).fit(X)
    codes, symbols = hasher.transform(X), hasher.symbols(X)
    np.testing.assert_array_equal(hamming(codes, codes), 2 * (symbols[:, None] != symbols).sum(axis=2))
    for same in (X * np.arange(1, 81)[:, None] - X[:, :1], sparse.csr_array(X), da.from_array(X, 9)):
        np.testing.assert_array_equal(hasher.transform(same), codes)
    digits, width = hasher.set_params(encoding="compact").fit_transform(X), (window - 1).bit_length()
    bits = np.unpackbits(digits.view(np.uint8), axis=1, bitorder="little")[:, : 37 * width]
    np.testing.assert_array_equal(bits.reshape(80, 37, width) @ 2 ** np.arange(width), symbols)
    index = sh.HammingIndex.create(37 * window)
    index.add(codes)
    assert not index.search(codes, 1)[0].any()


@pytest.mark.slow
@given(st.lists(st.integers(1, 90), min_size=1, max_size=6), st.booleans())
def test_bag_distances_equal_scipys(sizes, hausdorff):
    random = np.random.default_rng(sum(sizes))
    bags, targets = [random.normal(size=(size, 10)) for size in sizes], [*BAGS[:30], INSTANCES[:70]]
    packed, wta = block(targets), sh.WTAHasher(n_hashes=90).fit(INSTANCES)._hash
    planes = cut_along(ArrayReader(INSTANCES), np.zeros(10), orthogonal_directions(10, 300, random), 0.7, random)
    cases = [
        (FloatDistances(Landmarks(packed.instances, np.ones(10), np.ones(10)), packed.offsets, hausdorff), cdist),
        (
            CodeDistances(wta, wta.encode(packed.instances), packed.offsets, hausdorff),
            lambda a, b: 90 * cdist(wta.symbols(a), wta.symbols(b), "hamming"),
        ),
        (
            CodeDistances(planes, planes.encode(packed.instances), packed.offsets, hausdorff),
            lambda a, b: hamming(planes.encode(a), planes.encode(b)) ** 0.5,
        ),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "batch", 32_000)  # so that bags straddle batches
        found = [distances(block(bags)) for distances, _ in cases]
    for matrix, (_, pairs) in zip(found, cases, strict=True):
        np.testing.assert_allclose(matrix, [[bag_distance(pairs(a, b), hausdorff) for b in targets] for a in bags])


@pytest.mark.parametrize("learner", ["nn", "svm"])
def test_with_every_bag_a_medoid_it_is_the_textbook_method(learner):
    train, labels = BAGS[:50], LABELS[:50]
    z, queries = ([[bag_distance(cdist(a, b), True) for b in train] for a in bags] for bags in (train, TEST_BAGS))
    if learner == "nn":
        expected = Ridge(0.5).fit(z, 2 * labels - 1).predict(queries)
    else:
        expected = np.transpose(
            [SVC(C=3, gamma=0.004).fit(z, column).decision_function(queries) for column in labels.T]
        )
    settings = {"hashing": None, "standardize": False, "bag_distance": "hausdorff", "n_medoids": 50}
    model = sh.MIMLH(learner=learner, alpha=0.5, C=3, gamma=0.004, **settings).fit(train, labels)
    np.testing.assert_allclose(model.decision_function(TEST_BAGS), expected, atol=1e-5 if learner == "nn" else 5e-3)


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_each_variant_learns_and_survives_storage(settings, tmp_path):
    model = sh.MIMLH(**settings).fit(BAGS, 2 * LABELS - 1)
    scores, predicted = model.decision_function(TEST_BAGS), model.predict(TEST_BAGS)
    assert model.score(TEST_BAGS, TEST_LABELS) > 0.95
    np.testing.assert_array_equal(predicted, (scores > 0) | (scores == scores.max(axis=1, keepdims=True)))
    for copy in (pickle.loads(pickle.dumps(model)), model.save(tmp_path), sh.load(tmp_path)):
        np.testing.assert_array_equal(copy.decision_function(TEST_BAGS), scores)
        assert copy.get_params() == model.get_params()


@pytest.mark.parametrize("settings", [VARIANTS[1], VARIANTS[6], VARIANTS[10]], ids=str)
def test_beyond_the_sample_every_bag_counts(settings, monkeypatch):
    monkeypatch.setattr(learn, "EXACT_SVM_BAGS", 60)
    monkeypatch.setattr(learn, "_CLUSTERED_BAGS", 60)
    order = np.lexsort(LABELS.T)
    bags, labels = [BAGS[bag] for bag in order], LABELS[order]
    model = sh.MIMLH(n_medoids=20, **settings).fit(bags, labels)
    assert model.score(TEST_BAGS, TEST_LABELS) > 0.95
    if not settings["embed_labels"]:  # least squares with an intercept leaves no mean error over its rows
        np.testing.assert_allclose(model.decision_function(bags).mean(axis=0), (2 * labels - 1).mean(axis=0), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zarr", "hdf5", "dask", "sparse"])
@pytest.mark.parametrize("hashing", ["instance", None])
def test_the_container_changes_nothing(kind, hashing, tmp_path):
    with h5py.File(tmp_path / "bags.h5", "w") as file:
        instances = {
            "zarr": zarr.create_array({}, data=INSTANCES, chunks=(7, 10)),
            "hdf5": file.create_dataset("instances", data=INSTANCES),
            "dask": da.from_array(INSTANCES, (7, 4)),
            "sparse": sparse.csr_array(INSTANCES),
        }[kind]
        bags, model = sh.Bags(instances, OFFSETS), sh.MIMLH(hashing=hashing, n_hashes=16)
        expected = model.fit(BAGS, LABELS).decision_function(BAGS)
        with dask.config.set({"streamhash.memory": "1MB"}):
            scores = model.fit(bags, LABELS).decision_function(bags)
        assert isinstance(scores, np.ndarray if kind == "sparse" else da.Array)
        np.testing.assert_allclose(np.asarray(scores), expected, atol=1e-5)
        for index in (slice(5, 9), slice(None, None, -40), [3, 3, 1], np.arange(160) % 70 == 0, slice(9, 9)):
            np.testing.assert_allclose(np.asarray(model.decision_function(bags[index])), expected[index], atol=1e-5)
        np.testing.assert_array_equal(sparse.csr_array(bags[-1]).toarray(), BAGS[-1])


ODD = {
    "one-instance bags": lambda: ([bag[:1] for bag in BAGS], LABELS),
    "duplicates": lambda: (BAGS[:20] * 5, np.tile(LABELS[:20], (5, 1))),
    "a huge bag": lambda: ([np.tile(BAGS[0], (1000, 1)), *BAGS[1:60]], LABELS[:60]),
    "constant labels": lambda: (BAGS, np.column_stack([LABELS, np.zeros(160), np.ones(160)])),
    "bags with no label": lambda: (
        [*BAGS, *np.random.default_rng(0).normal(size=(20, 2, 10))],
        np.pad(LABELS, ((0, 20), (0, 0))),
    ),
    "hundreds of labels": lambda: (BAGS, np.tile(LABELS, 70)),
    "columns of very different scales": lambda: ([bag * np.logspace(-5, 5, 10) for bag in BAGS], LABELS),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("settings", [{}, {"learner": "svm", "hashing": "bag"}], ids=str)
def test_odd_bags(kind, settings):
    bags, labels = ODD[kind]()
    model = sh.MIMLH(n_hashes=32, **settings).fit(bags, labels)
    assert model.score(bags, labels) > 0.9
    if kind == "constant labels":
        assert (model.predict(bags)[:, -2:] == [0, 1]).all()


@pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")
@pytest.mark.parametrize("settings", VARIANTS[::2], ids=str)
def test_one_bag_or_identical_bags(settings):
    for copies in (1, 9):
        assert sh.MIMLH(**settings).fit([np.ones((2, 3))] * copies, [[0, 1]] * copies).predict(
            [np.zeros((1, 3))]
        ).tolist() == [[0, 1]]


def changed(number, bag):
    return [*BAGS[:number], bag, *BAGS[number + 1 :]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sh.MIMLH().fit(changed(7, np.empty((0, 10))), LABELS), "bag 7 is empty"),
        (lambda: sh.MIMLH().fit(changed(7, np.ones((2, 9))), LABELS), "bag 7 has 9 features, but bag 0 has 10"),
        (lambda: sh.MIMLH().fit(changed(7, np.full((2, 10), np.nan)), LABELS), r"bag 7 \(instance 0\) has NaN"),
        (lambda: sh.MIMLH(hasher="wta", window=11).fit(BAGS, LABELS), "window is 11, but there are only 10 features"),
        (lambda: sh.WTAHasher(window=11).fit(INSTANCES), "window is 11, but there are only 10 features"),
        (lambda: sh.WTAHasher(permutations=[[0, 1, 2, 2]]).fit(INSTANCES), "row 0 must hold distinct"),
        (lambda: sh.MIMLH().fit(BAGS, LABELS[1:]), "160 bags, but labels have 159"),
        (lambda: sh.MIMLH().fit(BAGS, LABELS * 2), "labels row 0 has 2"),
        (lambda: sh.MIMLH(learner="tree").fit(BAGS, LABELS), "'nn', 'svm'"),
        (lambda: sh.MIMLH(C=0).fit(BAGS, LABELS), "C must be a positive"),
        (
            lambda: sh.MIMLH(hashing=None).fit(BAGS, LABELS).predict([np.ones((1, 3))]),
            "10 features, but the bags have 3",
        ),
        (lambda: sh.Bags(INSTANCES[:5], [0, 2, 2, 5]), "bag 1 is empty"),
        (lambda: sh.Bags(INSTANCES[:5], [0, 2, 4]), "0 to the 5 instances"),
    ],
)
def test_bad_bags(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.filterwarnings("error::streamhash.StreamhashWarning")
@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("scene.mat", 0.77), ("reuters.arff", 0.94)])
def test_one_split_of_the_papers_data(shared, name, least):
    data, order = sh.read(shared / "miml" / name), np.random.default_rng(0).permutation(2000)
    bags, labels = sh.Bags(np.asarray(data.features.instances), data.features.offsets), np.asarray(data.labels)
    assert (
        sh.MIMLH().fit(bags[order[:800]], labels[order[:800]]).score(bags[order[1000:]], labels[order[1000:]]) > least
    )


def test_bags_that_are_frames_are_matched_by_name():
    bags, labels = make_bags(60)
    frames = [pd.DataFrame(bag).add_prefix("f") for bag in bags]
    mixed = [frame.iloc[:, ::-1].assign(note="text") if number else frame for number, frame in enumerate(frames)]
    expected, model = sh.MIMLH().fit(bags, labels).decision_function(bags), sh.MIMLH().fit(mixed, labels)
    assert list(model.feature_names_in_) == list(frames[0])
    np.testing.assert_allclose(model.decision_function(mixed[::-1]), expected[::-1], atol=1e-9)
    with pytest.raises(ValueError, match=r"'f0' is needed.*bag 1"):
        model.predict([frames[0], frames[1].iloc[:, 1:]])

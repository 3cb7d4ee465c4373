import dask
import numpy as np
import pytest
import zarr
from oracles import make_data, mean_of_nearest
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge as SklearnRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold

import streamhash as sh
from streamhash.arrays.readers import ArrayReader
from streamhash.encoders.base import rebuild_encoder
from streamhash.encoders.linear import FactoredHash, LinearHash, composed, cut_between
from streamhash.learning.landmarks import Landmarks
from streamhash.learning.regression import Ridge, moments

KERNELS = [{"kernel": "linear"}, {"kernel": "rbf", "n_landmarks": 100}]


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_array])
def test_merged_sums_give_scikit_learns_regression(wrap):
    X, y = make_data()
    ridge = Ridge(moments(wrap(X[:70]), y[:70]) + moments(wrap(X[70:]), y[70:]), 4)
    np.testing.assert_allclose(ridge.weights(3.0), SklearnRidge(3.0).fit(X, y).coef_.T, atol=1e-10)
    (rest,) = ridge.without(ArrayReader(wrap(X[:50])), ArrayReader(y[:50]), [3.0])
    np.testing.assert_allclose(rest, SklearnRidge(3.0).fit(X[50:], y[50:]).coef_.T, atol=1e-10)


def test_the_strength_minimises_textbook_cross_validation():
    X, y = make_data(60, 30)
    ridge, centred = Ridge(moments(X, y), 4), X - X.mean(axis=0)

    def error(strength):
        hat = centred @ np.linalg.solve(centred.T @ centred + strength * np.eye(30), centred.T) + 1 / 60
        return ((y - hat @ y) ** 2).sum() / 60 / (1 - np.trace(hat) / 60) ** 2

    assert ridge.error == pytest.approx(error(ridge.strength))
    assert ridge.error < min(error(ridge.strength / 2), error(ridge.strength * 2))


@pytest.mark.parametrize("points", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [np.asarray, sparse.csr_array])
def test_with_every_row_a_landmark_it_is_kernel_ridge(points, rows):
    X, y = make_data(80)
    landmarks = Landmarks(points(X), X.mean(axis=0), np.full(12, 0.2))
    np.testing.assert_allclose(landmarks(rows(X[:9])), rbf_kernel(X[:9], X, gamma=0.04))
    ridge = landmarks.ridge(landmarks.moments(rows(X), y))
    centring = np.eye(80) - 1 / 80
    centred = centring @ rbf_kernel(X, gamma=0.04) @ centring
    expected = KernelRidge(0.1, kernel="precomputed").fit(centred, y - y.mean(axis=0)).predict(centred)
    np.testing.assert_allclose((landmarks(X) - ridge.centre) @ ridge.weights(0.1), expected, atol=1e-4)


def test_cuts_lie_between_rows():
    values = np.repeat([[0.0, 7], [1, 7], [5, 7]], [10, 80, 10], axis=0)
    assert cut_between(values, np.array([0.6, 0.5])).tolist() == [3, np.inf]


@pytest.mark.slow
@pytest.mark.parametrize("settings", KERNELS, ids=str)
def test_predictions_are_means_of_hamming_neighbours(settings):
    X, y = make_data(900)
    model = sh.RidgeHashLDL(**settings).fit(X[:800], y[:800])
    expected = mean_of_nearest(model.transform(X[800:]), model.transform(X[:800]), y[:800], model.n_neighbors_)
    np.testing.assert_allclose(model.predict(X[800:]), expected, atol=1e-12)
    assert model.score(X[800:], y[800:]) > sh.BCLDL().fit(X[:800], y[:800]).score(X[800:], y[800:]) - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("settings", KERNELS, ids=str)
def test_columns_are_standardised_only_where_that_helps(settings):
    X, y = make_data(400, 6)
    noise = np.random.default_rng(5).normal(size=(400, 60))
    assert sh.RidgeHashLDL(**settings).fit(X * np.logspace(-6, 6, 6), y).standardize_
    assert not sh.RidgeHashLDL(**settings).fit(np.hstack([X, noise / 1000]), y).standardize_


@pytest.mark.filterwarnings("ignore:The fit seems to have learned nothing")
@pytest.mark.slow
@pytest.mark.parametrize("settings", KERNELS, ids=str)
@pytest.mark.parametrize(
    ("n", "m", "concentration"), [(8, 3, 1), (30, 100, 1), (100, 5, 0.3), (300, 200, 5), (2000, 30, 0.1)]
)
def test_pure_noise_costs_little_against_the_mean(settings, n, m, concentration):
    random = np.random.default_rng(n)
    X, y = random.normal(size=(n + 2000, m)), random.dirichlet([concentration] * 5, n + 2000)
    predicted = sh.RidgeHashLDL(**settings).fit(X[:n], y[:n]).predict(X[n:])
    mean = np.broadcast_to(y[:n].mean(axis=0), predicted.shape)
    assert sh.metrics.kl_divergence(y[n:], predicted) <= 1.03 * sh.metrics.kl_divergence(y[n:], mean)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "most"), list(zip(KERNELS, (2, 3), strict=True)), ids=str)
@pytest.mark.thorough
def test_each_chunk_is_read_once_a_pass(settings, most):
    reads = []

    class Counting(zarr.storage.WrapperStore):
        async def get(self, key, *args, **options):
            reads.append(key)
            return await self._store.get(key, *args, **options)

    X, y = make_data(30_000)
    array = zarr.create_array(Counting(zarr.storage.MemoryStore()), data=X, chunks=(700, 12))
    reads.clear()
    with dask.config.set({"streamhash.memory": "2MB"}):
        sh.RidgeHashLDL(**settings).fit(array, y)
    assert [reads.count(f"c/{chunk}/0") for chunk in range(43)] == [most] * 43


@pytest.mark.slow
def test_wide_sparse_text_needs_the_kernel(tmp_path):
    random = np.random.default_rng(0)
    topics = random.integers(3, size=900)
    words = (topics[:, None] * 40 + random.integers(60, size=(900, 12))) * 1801
    X = sparse.csr_array((np.ones(words.size), words.ravel(), np.arange(901) * 12), (900, 2**18))
    y = np.eye(3)[topics] + 0.1
    with pytest.raises(ValueError, match=r'kernel="rbf"\), BCLDL or BCTable'):
        sh.RidgeHashLDL().fit(X, y)
    sh.RidgeHashLDL(kernel="rbf", n_landmarks=200).fit(X[:800], y[:800], store=tmp_path)
    assert sh.load(tmp_path).score(X[800:], y[800:]) > 0.9


@pytest.mark.filterwarnings("error::streamhash.StreamhashWarning")
@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Yeast_heat", "emotion6", "SBU_3DFE"])
def test_it_beats_the_mean_and_bcldl_on_real_data(shared, name):
    data = sh.read(shared / "ldl" / f"{name}.mat")
    X, y = np.asarray(data.features), np.asarray(data.labels)
    ridge, mean = sh.evaluate(sh.RidgeHashLDL(), X, y, folds=5)["kl_divergence"]
    folds = KFold(5, shuffle=True, random_state=0).split(X)
    paper = np.mean([sh.metrics.kl_divergence(y[b], sh.BCLDL().fit(X[a], y[a]).predict(X[b])) for a, b in folds])
    assert ridge < min(mean, paper)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("width", "rank", "kind"), [(90, 5, FactoredHash), (6, 5, LinearHash)])
def test_either_form_of_a_linear_hash_gives_the_plain_signs(container, width, rank, kind):
    random = np.random.default_rng(0)
    rows, centre, weights = (
        random.normal(size=(200, width)),
        random.normal(size=width),
        random.normal(size=(width, rank)),
    )
    cuts = LinearHash(np.zeros(rank), random.normal(size=(rank, 128)), random.normal(size=128))
    learned = composed(centre, weights, cuts)
    hasher = rebuild_encoder(learned.spec(), learned.arrays())
    assert isinstance(hasher, kind)
    expected = np.packbits((rows - centre) @ weights @ cuts.directions > cuts.thresholds, axis=1, bitorder="little")
    assert (hasher.encode(container(rows)).view(np.uint8) == expected).all()
    rows[7, 3] = np.inf
    with pytest.raises(ValueError, match="row 7 has an infinite value in column 3"):
        hasher.encode(container(rows))

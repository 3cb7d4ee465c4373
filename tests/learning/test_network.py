"""The parts of the network, each against a plain version."""

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

from streamhash.arrays.blocks import as_features
from streamhash.arrays.readers import ArrayReader
from streamhash.kernels.chance import add_random_projections, shuffled_positions
from streamhash.kernels.descent import adagrad, adamw
from streamhash.kernels.jit import frozen
from streamhash.kernels.layers import add_table_rows, multiply, to_panels
from streamhash.learning.network import shuffle
from streamhash.learning.network.inputs import Prepared, TrainingRows, learn_inputs
from streamhash.learning.network.layers import CROSS_ENTROPY, KL_DIVERGENCE, Network, Shape
from streamhash.learning.network.shuffle import Folds, join_pages
from streamhash.runtime.blocks import Column
from streamhash.runtime.passes import Rows
from streamhash.schema import Features

HIDDEN = [(), (5,), (7, 19), (33, 4, 6)]


def make_network(shape, n_rows, random, dtype):
    network = Network(shape, *(random.normal(0, 0.5, size).astype(dtype) for size in (shape.n_parameters, shape.table)))
    matrix = sparse.random_array((n_rows, shape.n_slots + 1), density=0.4, format="csr", dtype=np.float32, rng=random)
    slots = frozen(matrix.indices.astype(np.int32) - 1)  # the first column has no weights
    dense = random.normal(size=(n_rows, shape.n_dense)).astype(dtype)
    return (
        network,
        Prepared(dense, frozen(matrix.data), slots, matrix.indptr.astype(np.int64), slots),
        matrix.toarray()[:, 1:],
    )


def textbook_scores(network, dense, sparse_columns, factors=None):
    width = network.shape.first_hidden
    first = dense @ network.matrices[0] + sparse_columns @ network.table + network.biases[0]
    sums = first[:, :width]
    for layer, (matrix, bias) in enumerate(zip(network.matrices[1:], network.biases[1:], strict=True)):
        sums = (np.maximum(sums, 0) * (1 if factors is None else factors[layer])) @ matrix + bias
    return first[:, width:] + (sums if width else 0)


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("loss", [KL_DIVERGENCE, CROSS_ENTROPY], ids=lambda loss: loss.name)
def test_gradients_match_finite_differences(hidden, loss):
    random, shape = np.random.default_rng(0), Shape(4, 6, hidden, 3)
    network, rows, columns = make_network(shape, 9, random, np.float64)
    labels = random.dirichlet([1, 1, 1], 9) if loss is KL_DIVERGENCE else (random.random((9, 3)) < 0.5) * 1.0
    weights, factors = random.random(9), [(random.random((9, width)) < 0.8) / 0.8 for width in hidden]

    def total_loss():
        scores = textbook_scores(network, rows.dense, columns, factors)
        if loss is KL_DIVERGENCE:
            return weights @ -(labels * special.log_softmax(scores, axis=1)).sum(axis=1)
        return weights @ (np.logaddexp(0, scores) - labels * scores).sum(axis=1)

    def differences(array):
        found = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            array[index] += 1e-6
            above = total_loss()
            array[index] -= 2e-6
            found[index] = (above - total_loss()) / 2e-6
            array[index] += 1e-6
        return found

    waiting = [factor.ravel() for factor in factors]
    scores, activations = network.forward(rows, lambda size: waiting.pop(0))
    gradients = Network(shape, np.full(shape.n_parameters, np.nan), network.table[:0])
    first = network.backward(rows, activations, (loss.predict(scores) - labels) * weights[:, None], 1 / 0.8, gradients)
    np.testing.assert_allclose(gradients.parameters, differences(network.parameters), atol=1e-6)
    np.testing.assert_allclose(columns.T @ first, differences(network.table), atol=1e-6)


@given(st.sampled_from(HIDDEN), st.integers(0, 20), st.integers(0, 5), st.integers(1, 40), st.integers(0, 70))
def test_scores_are_the_textbooks_whatever_rows_come_along(hidden, n_dense, n_slots, n_labels, n_rows):
    shape = Shape(n_dense, n_slots, hidden, n_labels)
    network, rows, columns = make_network(shape, n_rows, np.random.default_rng(n_rows), np.float32)
    scores = network.add_scores(np.zeros((n_rows, n_labels)), rows)
    np.testing.assert_allclose(scores, textbook_scores(network, rows.dense, columns), atol=1e-4)
    for row in range(0, n_rows, 11):
        alone = network.add_scores(np.zeros((1, n_labels)), rows.rows(row, row + 1))
        np.testing.assert_array_equal(alone[0], scores[row])


@given(st.integers(0, 70), st.integers(0, 40), st.integers(0, 40))
def test_products(n_rows, n_inputs, n_outputs):
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(n_rows, n_inputs)).astype(np.float32), random.normal(size=(n_inputs, n_outputs))
    np.testing.assert_allclose(multiply(rows, n_inputs, to_panels(weights), n_outputs), rows @ weights, atol=1e-4)


def test_adamw_takes_the_textbooks_steps():
    random = np.random.default_rng(0)
    weights, (means, squares) = random.normal(size=50).astype(np.float32), np.zeros((2, 50), np.float32)
    expected, first, second = weights.astype(float), 0, 0
    for step, gradients in enumerate(random.normal(size=(20, 50)).astype(np.float32), 1):
        adamw((weights, gradients, means, squares), step, 0.01, 0.3)
        first, second = 0.9 * first + 0.1 * gradients, 0.999 * second + 0.001 * gradients**2
        expected -= 0.01 * (0.3 * expected + first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.999**step)))
    np.testing.assert_allclose(weights, expected, atol=1e-5)


@pytest.mark.parametrize("width", [1, 3, 4, 15, 16, 23, 77])
def test_the_rows_of_a_table_are_added_in_order_and_to_the_last_bit(width):
    random = np.random.default_rng(width)
    table, values = random.standard_normal((9, width), np.float32), random.standard_normal(40, np.float32)
    slots, starts = random.integers(-2, 9, 40, np.int32), np.array([0, 25, 25, 40])
    sums, expected = np.ones((2, 3, width + 2), np.float32)
    add_table_rows(frozen(values), frozen(slots), starts, frozen(table), sums)
    for row, value, slot in zip(np.arange(3).repeat(np.diff(starts)), values, slots, strict=True):
        expected[row, :width] += value * table[slot] * (slot >= 0)
    np.testing.assert_array_equal(sums, expected)


def test_adagrad_takes_the_textbooks_steps():
    random = np.random.default_rng(0)
    network, rows, columns = make_network(Shape(0, 6, (4,), 3), 9, random, np.float32)
    gradients, squares = random.normal(size=(9, 7)).astype(np.float32), np.full((6, 2), 0.1, np.float32)
    expected, sums = network.table.astype(float), squares.astype(float)
    adagrad(rows[1:4], gradients, network.table, squares, 4, (0.2, 0.5))
    for row, gradient in zip(columns, gradients, strict=True):
        for part, (own, rate) in enumerate([(slice(4), 0.2), (slice(4, None), 0.5)]):
            of_table = np.outer(row, gradient[own])
            sums[:, part] += (of_table**2).mean(axis=1)
            expected[:, own] -= rate * of_table / np.sqrt(sums[:, [part]])
    np.testing.assert_allclose(network.table, expected, atol=1e-5)


def test_the_projection_of_sparse_columns_is_pinned_and_keeps_angles():
    def projected(rows, pool, width):
        out = np.zeros((rows.shape[0], width), np.float32)
        add_random_projections(frozen(rows.data), frozen(rows.indices), rows.indptr.astype(np.int64), frozen(pool), out)
        return out

    ones = sparse.eye_array(3, dtype=np.float32, format="csr")
    assert projected(ones, np.arange(4096, dtype=np.float32), 1).ravel().tolist() == [1641, 4447, 4118]
    rows = sparse.random_array((30, 200), density=0.2, format="csr", dtype=np.float32, rng=0)
    found = projected(rows, np.random.default_rng(0).standard_normal(8192, np.float32), 4096) / np.sqrt(2 * 4096)
    np.testing.assert_allclose(found @ found.T, (rows @ rows.T).toarray(), atol=1.5)


@given(st.integers(1, 3000), st.integers(0, 2**31), st.floats(0, 1))
def test_positions_are_a_permutation_however_the_rows_are_cut(n, seed, share):
    cut = int(share * n)
    positions = np.concatenate([shuffled_positions(0, cut, n, seed), shuffled_positions(cut, n, n, seed)])
    assert sorted(positions) == list(range(n))
    np.testing.assert_array_equal(positions, shuffled_positions(0, n, n, seed))


def shuffled(X, weights=None, size=None):
    n = X.shape[0]
    arrays = {
        "labels": np.column_stack([np.arange(n), np.ones(n)]),
        "weights": np.ones(n) if weights is None else weights,
        "totals": np.zeros(n),
    }
    columns = {name: Column(ArrayReader(array), np.asarray) for name, array in arrays.items()}
    with Rows({"features": Column(ArrayReader(X), as_features), **columns}) as rows:
        return shuffle.shuffle(rows, size or n, seed=3)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_shuffle_keeps_rows_whole_and_is_the_same_through_scratch(is_sparse, monkeypatch):
    n, random = 20_000, np.random.default_rng(0)
    X, weights = random.normal(size=(n, 6)) * (random.random((n, 6)) < 0.5), random.integers(4, size=n) * 1.0
    given = sparse.csr_array(X) if is_sparse else X
    in_memory = list(shuffled(given, weights, 15_000).pages)
    monkeypatch.setattr(shuffle, "_MIN_RUN_BYTES", 1)
    with dask.config.set({"streamhash.memory": "1MB"}):
        on_disk = list(shuffled(given, weights, 15_000).pages)
    assert [page.numbers.tolist() for page in on_disk] == [page.numbers.tolist() for page in in_memory]
    rows = join_pages(on_disk)
    np.testing.assert_array_equal(rows.features.toarray() if is_sparse else rows.features, X[rows.numbers])
    np.testing.assert_array_equal(rows.labels[:, 0], rows.numbers)
    np.testing.assert_array_equal(rows.weights, weights[rows.numbers])
    assert rows.weights.all()
    assert len(set(rows.numbers)) == rows.size == pytest.approx(15_000 * 3 / 4, rel=0.02)
    for page in on_disk[:-1]:  # each has its share of every tenth of the input
        assert np.bincount(page.numbers * 10 // n).min() > 0.06 * page.size


@pytest.mark.parametrize("n_distinct", [300, 6000])
def test_copies_are_held_out_together(n_distinct):
    X = np.tile(np.random.default_rng(0).normal(size=(n_distinct, 4)), (3, 1))
    pages = shuffled(X).pages
    first = pages[0]._replace(labels=pages[0].features)
    folds = Folds(pages, first, learn_inputs(TrainingRows(Features(4), X, [X], len(X), None), 0).prepare, seed=0)
    held_out = set(join_pages(list(folds.held_out(1).pages)).numbers % n_distinct)
    training = np.concatenate([page.numbers[folds.training_rows(page, 1)] for page in pages])
    assert len(held_out) > n_distinct / 10
    assert len(training) == folds.held_out(1).n_training == 3 * (n_distinct - len(held_out))
    assert not held_out & set(training % n_distinct)


def test_measurements_beside_hashed_words_are_scaled_and_the_words_are_not():
    random = np.random.default_rng(0)
    words = sparse.random_array((3000, 5000), density=0.004, format="csr", rng=0)
    numbers = np.column_stack([random.normal(1990, 20, 3000), 1e7 * random.random(3000) * (random.random(3000) < 0.1)])
    rows = sparse.csr_array(sparse.hstack([numbers, words]))
    inputs = learn_inputs(
        TrainingRows(Features(5002), rows, [rows], 3000, np.bincount(rows.indices, minlength=8192)), 10**6
    )
    prepared = inputs.prepare(rows)
    assert inputs.numeric.tolist() == [0, 1]
    assert np.corrcoef(prepared.dense[:, 0], numbers[:, 0])[0, 1] > 0.99
    assert np.abs(prepared.dense).max() < 10
    lengths = np.sqrt(np.add.reduceat(prepared.values**2, prepared.starts[:-1]))
    assert np.median(lengths) == pytest.approx(1, abs=0.01)
    np.testing.assert_array_equal(inputs.prepare(rows[:9].toarray()).dense, prepared.dense[:9])

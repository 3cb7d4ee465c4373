import numpy as np
import pytest
from oracles import make_codes, nearest

from streamhash.kernels.centres import rank_centres
from streamhash.kernels.jit import frozen
from streamhash.kernels.tiles import to_tiles


@pytest.mark.parametrize("n_bits", [17, 64, 320])
@pytest.mark.parametrize("kind", [{}, {"centres": 3, "noise": 0}], ids=["uniform", "ties"])
@pytest.mark.parametrize("n_centres", [64, 640])
def test_centres_are_ranked_as_in_a_sorted_distance_matrix(n_bits, kind, n_centres):
    centres = make_codes(n_centres, n_bits, **kind)
    queries = np.vstack([make_codes(20, n_bits, 1), centres[:3], ~centres[:3]])
    for count in {1, 14, 63, 64, min(65, n_centres), n_centres}:
        ranked = rank_centres(frozen(to_tiles(centres)), frozen(queries), count)
        distances, numbers = nearest(queries, centres, count)
        np.testing.assert_array_equal(ranked, np.stack([numbers, distances], axis=2))

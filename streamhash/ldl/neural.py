"""Label distributions from a network, corrected by near stored rows."""

from streamhash.estimators.base import Learned
from streamhash.estimators.neural.base import NeuralEstimator
from streamhash.estimators.neural.heads import BlendedDistributions
from streamhash.ldl.base import HashedLDL, warn_of_class_column
from streamhash.runtime.passes import Rows


class NeuralHashLDL(NeuralEstimator, HashedLDL):
    """Predicts label distributions with a small network, which the nearest stored rows overrule where they know better.

    A row's code holds both the network's prediction and the row's content, so its neighbours are alike in both. The
    labels are shares, percentages or counts. Whatever is "auto" is chosen on held-out rows, and the same rows and
    seed give the same model under any budget.

    Parameters
    ----------
    n_bits : int, default=256
        The length of a code, from 1 to 4096. A quarter of the bits describe the prediction.
    n_neighbors : int, default=64
        How many stored rows have a vote. With 0, the network predicts alone. `set_params` changes it with no refit.
    hidden : int, list of int or "auto", default="auto"
        The widths of the hidden layers. An empty list gives a linear model. "auto" chooses them on held-out rows.
    epochs : int or "auto", default="auto"
        How often the network goes through its rows. "auto" chooses that on held-out rows.
    max_samples : int, "auto" or None, default="auto"
        The most rows that the network learns from, drawn at random. Every row is indexed all the same. "auto" is 10
        million, or fewer if dense rows would take more than 8 GB of scratch disk. None means all rows.
    recall : float, default=1.0
        At 1, the search for neighbours is exact. Below 1, a large model searches more quickly, and finds at least this
        share of the true neighbours on average. `set_params` changes it with no refit.
    random_state : int, Generator, RandomState or None, default=0
        The seed of the shuffle, the network and the directions of the bits.

    Examples
    --------
    Two kinds of rows have two features each, and votes for two labels. The defaults suit real data, and these settings
    only keep the example quick.

    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.NeuralHashLDL(hidden=[], epochs=50).fit(X, y)
    >>> model.predict([[1, 0], [0, 1]]).round(1).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    """

    _head_class = BlendedDistributions

    def _learn(self, rows: Rows) -> Learned:
        warn_of_class_column(rows)
        return super()._learn(rows)

"""Draw cross-validation results, a prediction beside its neighbours, and the instances of a bag."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from streamhash import metrics
from streamhash.arrays.blocks import ArrayLike, is_sparse
from streamhash.arrays.inputs import is_frame
from streamhash.arrays.offsets import ceil_div
from streamhash.arrays.readers import Reader
from streamhash.data.bags import holds_bags
from streamhash.data.write import whole_file
from streamhash.display import shortened
from streamhash.errors import one_of
from streamhash.evaluation.validation import BASELINE
from streamhash.model.model import Model
from streamhash.storage.paths import Location
from streamhash.storage.store import store_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from streamhash.estimators.bags import MIMLH, NeuralHashMIML
    from streamhash.estimators.base import IndexedEstimator

_MAX_COLUMNS = 3  # of panels
_MAX_TICK_CHARACTERS = 30  # more do not fit side by side under a panel
_MAX_INSTANCES, _MAX_LABELS, _MAX_NAME = 40, 30, 60  # in the plot of a bag; the last counts characters


def _text(value: object) -> str:
    """Escape a user's text, as Matplotlib would read what lies between dollar signs as a formula."""
    return str(value).replace("$", r"\$")


def _panels(count: int, **options: Any) -> "tuple[Figure, list[Axes]]":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plots need Matplotlib: pip install matplotlib, or streamhash's `plot` extra.") from None
    columns = min(count, _MAX_COLUMNS)
    rows = ceil_div(count, columns)
    figure = Figure(figsize=(3.8 * columns, 3 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _finish(figure: "Figure", path: Location | None) -> "Figure":
    if path is not None:
        with whole_file(path, overwrite=True) as temporary:
            figure.savefig(temporary, format=Path(path).suffix[1:] or None)
    return figure


def plot(results: pd.DataFrame, path: Location | None = None, *, measures: Sequence[str] | None = None) -> "Figure":
    """Draw the measures from `evaluate` as bars, or those from `sweep` as curves over its first parameter.

    Parameters
    ----------
    results : pandas.DataFrame
        What `evaluate` or `sweep` returned.
    path : path or URL, optional
        Where to save the picture, in the format that it ends in.
    measures : list of str, optional
        The columns to draw. By default, every measure that has a value.

    Returns
    -------
    matplotlib.figure.Figure
        The picture, which a notebook shows.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import streamhash as sh
    >>> X = np.random.default_rng(0).normal(size=(200, 4))
    >>> y = np.exp(X[:, :3])
    >>> results = sh.evaluate(sh.BCLDL(n_bits=16), X, y, folds=2)
    >>> figure = sh.plot(results, f"{tempfile.mkdtemp()}/results.png", measures=["kl_divergence"])
    """
    known = [name for name in results.columns if name in metrics.__all__] if isinstance(results, pd.DataFrame) else []
    if not known:
        raise TypeError("plot takes a frame from evaluate or sweep.")
    parameters = list(results.columns[: results.columns.get_loc(known[0])])
    chosen = [measures] if isinstance(measures, str) else measures or list(results[known].dropna(axis=1, how="all"))
    figure, panels = _panels(len(chosen))
    for measure, axes in zip(chosen, panels, strict=True):
        one_of("A measure", measure, *results.columns[len(parameters) :])
        axes.set_title(f"{measure} ({'higher' if measure in metrics.HIGHER_IS_BETTER else 'lower'} is better)", size=10)
        if parameters:
            _curves(axes, results, parameters, measure)
        else:
            colours = ["0.6" if name == BASELINE else "C0" for name in results.index]
            axes.bar(range(len(results)), results[measure], yerr=results.get(f"{measure}_std"), color=colours)
            axes.set_xticks(range(len(results)), list(map(_text, results.index)))
    if parameters:
        panels[0].legend(fontsize=8)
    return _finish(figure, path)


def _curves(axes: "Axes", results: pd.DataFrame, parameters: list[str], measure: str) -> None:
    across, *others = parameters
    tried = results[results.index != BASELINE]
    curves: dict[str, list[tuple[int, float]]] = {}
    values = list(dict.fromkeys(tried[across]))
    if all(isinstance(value, Real) for value in values):
        values.sort()
    for name, row in tried.iterrows():
        label = ", ".join([str(name), *(f"{other}={row[other]}" for other in others)])
        curves.setdefault(label, []).append((values.index(row[across]), row[measure]))
    for label, points in curves.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=_text(label))
    if BASELINE in results.index:
        axes.axhline(np.mean(results.loc[BASELINE, measure]), color="0.5", linestyle="--", label=BASELINE)
    axes.set_xticks(range(len(values)), list(map(_text, values)))
    axes.set_xlabel(_text(across))


def plot_neighbors(
    model: "IndexedEstimator", row: ArrayLike, path: Location | None = None, *, n_neighbors: int = 5
) -> "Figure":
    """Draw the prediction for one row, beside the distributions of its nearest stored rows.

    For a model with a network, it also draws the network's own prediction, and gives the weight of each part.

    Parameters
    ----------
    model : estimator
        A fitted model that keeps its rows.
    row : array of shape (n_features,) or (1, n_features)
        The row's features. For a model of bags, it is one bag.
    path : path or URL, optional
        Where to save the picture, in the format that it ends in.
    n_neighbors : int, default=5
        How many stored rows to draw.

    Returns
    -------
    matplotlib.figure.Figure
        The picture, which a notebook shows.

    Examples
    --------
    >>> import streamhash as sh
    >>> X, y = [[1, 0], [0, 1]] * 20, [[9, 1], [2, 8]] * 20
    >>> model = sh.BCLDL(n_bits=8).fit(X, y)
    >>> figure = sh.plot_neighbors(model, [1, 0], n_neighbors=2)
    >>> [axes.get_title() for axes in figure.axes]
    ['prediction', '0 (distance 0)', '2 (distance 0)']
    """
    row = _one_bag(model, row) if model.takes_bags else _one_row(row)
    titles, bars = (_weighted_parts if hasattr(model, "explain") else _neighbours)(model, row, n_neighbors)
    names, shares = list(map(_text, bars.columns)), bars.to_numpy()
    rotation = 90 if sum(map(len, names)) > _MAX_TICK_CHARACTERS else 0
    figure, panels = _panels(len(shares), sharey=True)
    for axes, title, heights in zip(panels, titles, shares, strict=True):
        axes.bar(range(len(names)), heights, color="C1" if axes is panels[0] else "C0")
        axes.set_xticks(range(len(names)), names, rotation=rotation)
        axes.set_title(_text(title), size=10)
    return _finish(figure, path)


def _one_row(row: ArrayLike) -> ArrayLike:
    if isinstance(row, pd.Series):
        row = row.to_frame().T.infer_objects()
    elif is_sparse(row) or np.ndim(row) == 1:
        row = row.reshape(1, -1) if hasattr(row, "reshape") else [row]
    if np.shape(row)[0] != 1:
        raise ValueError(f"plot_neighbors takes one row, but got {np.shape(row)[0]}.")
    return row


def _one_bag(model: Any, bag: ArrayLike) -> Reader:
    """Take the instances of a bag, the rows of a table that name the same bag, or `Bags` of one."""
    fitted = Model(store_of(model))
    is_table = is_frame(bag) and fitted.schema.bag and fitted.schema.bag.name in list(bag.columns)
    bags = fitted.features(bag if is_table or holds_bags(bag) else [bag]).reader
    if bags.shape[0] != 1:
        raise ValueError(f"The plot takes one bag, but got {bags.shape[0]}.")
    return bags


def _neighbours(model: Any, row: ArrayLike, n_neighbors: int) -> tuple[list[str], pd.DataFrame]:
    """Return the titles and the bars of the prediction and of the nearest rows."""
    distances, ids = (np.asarray(found)[0] for found in model.kneighbors(row, n_neighbors))
    titles = [f"{one} (distance {distance})" for one, distance in zip(ids, distances, strict=True)]
    bars = [np.asarray(model.predict(row))[0], *model.get(ids)[1]]
    return ["prediction", *titles], pd.DataFrame(bars, columns=model.label_names_)


def _weighted_parts(model: Any, row: ArrayLike, n_neighbors: int) -> tuple[list[str], pd.DataFrame]:
    """Return the same for a model that explains its predictions, with each part's weight."""
    parts = model.explain(row, n_neighbors)
    labels = parts.iloc[:, parts.columns.get_loc("weight") + 1 :]
    if labels.dtypes.iloc[0].kind == "O":  # each entry names its strongest labels
        labels = pd.DataFrame(labels.iloc[:, 0].tolist()).fillna(0)
    else:
        labels.columns = model.label_names_ or range(labels.shape[1])
    titles = ["prediction"]
    for source, one, distance, weight in parts[["source", "id", "distance", "weight"]].itertuples(index=False):
        name = f"{one} (distance {distance})" if pd.notna(one) else source
        titles.append(f"{name}: {weight:.1%}")
    return titles, pd.DataFrame([parts["weight"] @ labels, *(entry for _, entry in labels.iterrows())])


def plot_instances(
    model: "MIMLH | NeuralHashMIML", bag: ArrayLike, path: Location | None = None, *, names: Sequence[str] | None = None
) -> "Figure":
    """Draw the score of each instance of a bag for each label, under the scores of the bag as a whole.

    Red speaks for a label, and blue against it. A dot marks the top instance of each label that the bag gets. Of a
    large bag, the 40 instances with the highest scores are drawn, and of many labels, the bag's top 30.

    Parameters
    ----------
    model : MIMLH or NeuralHashMIML
        A fitted model.
    bag : array of shape (n_instances, n_features), frame or Bags
        One bag.
    path : path or URL, optional
        Where to save the picture, in the format that it ends in.
    names : list of str, optional
        A name for each instance, such as its text. By default, instances go by their position.

    Returns
    -------
    matplotlib.figure.Figure
        The picture, which a notebook shows.

    Examples
    --------
    >>> import numpy as np
    >>> import streamhash as sh
    >>> bags = list(np.random.default_rng(0).normal(size=(200, 3, 2)))
    >>> model = sh.MIMLH().fit(bags, [bag.max(axis=0) > 1 for bag in bags])
    >>> figure = sh.plot_instances(model, bags[0], names=["left", "middle", "right"])
    """
    if not getattr(model, "takes_bags", False):
        raise TypeError(f"plot_instances takes a model of bags, not a {type(model).__name__}.")
    bags = _one_bag(model, bag)
    scores, (of_bag,) = np.asarray(model.instance_scores(bags)), np.asarray(model.decision_function(bags))
    if names is not None and len(names) != len(scores):
        raise ValueError(f"The bag has {len(scores)} instances, but there are {len(names)} names.")
    labels = _highest(of_bag, _MAX_LABELS)
    tops = {label: scores[:, label].argmax() for label in labels[np.asarray(model.predict(bags))[0, labels] == 1]}
    merit = scores[:, labels].max(axis=1)
    merit[list(tops.values())] = np.inf
    instances = _highest(merit, _MAX_INSTANCES)

    figure, (axes,) = _panels(1)
    cells = np.vstack([of_bag[labels], scores[np.ix_(instances, labels)]])
    limit = np.abs(cells).max() or 1
    figure.colorbar(axes.imshow(cells, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto"), label="score")
    axes.axhline(0.5, color="black")
    dots = np.searchsorted(labels, list(tops)), 1 + np.searchsorted(instances, list(tops.values()))
    axes.scatter(*dots, color="black", s=12)
    rows = ["whole bag", *map(_shortened, instances if names is None else np.array(names)[instances])]
    axes.set_yticks(range(len(rows)), rows)
    columns = labels if model.label_names_ is None else np.array(model.label_names_)[labels]
    axes.set_xticks(range(len(labels)), list(map(_shortened, columns)), rotation=90)
    figure.set_size_inches(2 + 0.35 * len(labels) + 0.08 * max(map(len, rows)), 1.8 + 0.28 * len(rows))
    return _finish(figure, path)


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the highest values, in their own order."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _shortened(name: object) -> str:
    return _text(shortened(" ".join(str(name).split()), _MAX_NAME))

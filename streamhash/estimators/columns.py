"""Match the columns of new rows with those that a model was fitted on."""

from streamhash.arrays.inputs import as_matrix
from streamhash.arrays.names import not_among
from streamhash.arrays.readers import Reader
from streamhash.arrays.types import ArrayLike
from streamhash.arrays.values import as_features
from streamhash.errors import warn
from streamhash.estimators.base import require_features
from streamhash.index.snapshot import Snapshot
from streamhash.runtime.blocks import Column


def fitted_features(snapshot: Snapshot, X: ArrayLike, name: str) -> Column:
    """Return the column of rows for a fitted model. Where both sides have names, columns are matched by name."""
    reader = as_matrix(X, "features", snapshot.manifest.description["feature_names"])
    require_features(snapshot, reader, name)
    return Column(reader, as_features)


def warn_of_new_labels(snapshot: Snapshot, labels: Reader) -> None:
    """Warn of labels that the model lacks, since leaving one out changes the shares of the others.

    The features and the ids do not count, as one frame may be given for both X and y.
    """
    description = snapshot.manifest.description
    other_roles = [*(description["feature_names"] or ()), description.get("id_name") or ""]
    if unknown := not_among(labels.left_out, other_roles):
        warn(
            f"The labels have {len(unknown)} column(s) that the model lacks, such as {unknown[0]!r}. "
            "They are left out. If they are labels, fit the model again."
        )

"""What a fitted model shows of itself."""

from streamhash.arrays.treatment import Treatment, features_in_words
from streamhash.display import Facts, columns_in_words
from streamhash.index.snapshot import Snapshot


def facts_of(snapshot: Snapshot, takes_bags: bool) -> Facts:
    """Describe a model from its commit alone, so that no file is read."""
    manifest, description = snapshot.manifest, snapshot.manifest.description
    facts = {}
    if manifest.n_bits:
        facts["bags" if takes_bags else "rows"] = f"{manifest.size:,}, as codes of {manifest.n_bits} bits"
    names, treatment = description["feature_names"], Treatment.stored_in(description)
    facts["features"] = features_in_words(description["n_features"], names, treatment)
    facts["labels"] = columns_in_words(manifest.n_labels, description["label_names"])
    facts["store"] = "none, so the model is in memory" if snapshot.files.in_memory else snapshot.files.location
    return facts | {"commit": str(manifest.number)}

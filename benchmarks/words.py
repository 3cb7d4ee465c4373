"""The large real set: 3.6 million words, each labelled with its frequencies in 13 languages.

It is built from the `wordfreq` package (data by Robyn Speer, CC BY-SA 4.0). Its author asks that the data not be
exported, so it is kept only in a temporary folder.
"""

import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import HashingVectorizer

LANGUAGES = ["ca", "cs", "de", "en", "es", "fi", "fr", "it", "nb", "nl", "pl", "pt", "sv"]
N_TEST = 20_000
FOLDER = Path(tempfile.gettempdir()) / "streamhash-words"


def _build():
    import wordfreq

    lists = [wordfreq.get_frequency_dict(language, "large") for language in LANGUAGES]
    words = sorted({word for frequencies in lists for word in frequencies if word.isalpha()})
    words = [words[place] for place in np.random.default_rng(0).permutation(len(words))]
    labels = np.column_stack([[frequencies.get(word, 0.0) for word in words] for frequencies in lists])
    hasher = HashingVectorizer(analyzer="char_wb", ngram_range=(1, 4), n_features=2**18, dtype=np.float32)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "words.txt").write_text("\n".join(words), encoding="utf-8")
    scipy.sparse.save_npz(FOLDER / "features.npz", hasher.transform(words), compressed=False)
    np.save(FOLDER / "labels.npy", labels / labels.sum(axis=1, keepdims=True))


def load():
    """Return the words, their hashed character n-grams and their labels, shuffled. The last N_TEST are for testing."""
    if not (FOLDER / "labels.npy").exists():
        _build()
    words = (FOLDER / "words.txt").read_text(encoding="utf-8").split("\n")
    return words, scipy.sparse.load_npz(FOLDER / "features.npz").tocsr(), np.load(FOLDER / "labels.npy")

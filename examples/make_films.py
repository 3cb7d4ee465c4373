"""Write made-up films into the current folder, for the other examples and for those in the docs.

exports/ holds two days of rated films, new.csv some that nobody has rated, and votes.h5 the rated ones as arrays.
"""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd

random = np.random.default_rng(0)
features = random.normal(size=(3100, 16))
liking = 3 + np.tanh(features @ random.normal(0, 0.3, 16))
shares = np.exp(-((np.arange(1, 6) - liking[:, None]) ** 2))
votes = random.multinomial(50, shares / shares.sum(axis=1, keepdims=True))

films = pd.DataFrame(features).add_prefix("f").assign(film=[f"film-{number}" for number in range(len(features))])
films[3000:].to_csv("new.csv", index=False)
films[[f"stars_{stars}" for stars in range(1, 6)]] = votes
Path("exports").mkdir(exist_ok=True)
films[:2000].to_csv("exports/day-1.csv", index=False)
films[2000:3000].to_parquet("exports/day-2.parquet")
with h5py.File("votes.h5", "w") as file:
    file["features"], file["labels"] = features[:3000], votes[:3000]

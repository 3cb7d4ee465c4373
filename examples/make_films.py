"""Write made-up films into the current folder, for the other examples and for those in the docs.

exports/ holds two days of rated films, new.csv some that nobody has rated, and votes.h5 the rated ones as arrays.
films.csv is a raw table, with text, a category, dates and gaps.
"""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd

STARS = [f"stars_{stars}" for stars in range(1, 6)]
random = np.random.default_rng(0)


def votes_for(liking):
    """Draw 50 votes for each film, which gather around how well it is liked."""
    shares = np.exp(-((np.arange(1, 6) - liking[:, None]) ** 2))
    return random.multinomial(50, shares / shares.sum(axis=1, keepdims=True))


features = random.normal(size=(3100, 16))
votes = votes_for(3 + np.tanh(features @ random.normal(0, 0.3, 16)))

films = pd.DataFrame(features).add_prefix("f").assign(film=[f"film-{number}" for number in range(len(features))])
films[3000:].to_csv("new.csv", index=False)
films[STARS] = votes
Path("exports").mkdir(exist_ok=True)
films[:2000].to_csv("exports/day-1.csv", index=False)
films[2000:3000].to_parquet("exports/day-2.parquet")
with h5py.File("votes.h5", "w") as file:
    file["features"], file["labels"] = features[:3000], votes[:3000]

moods = pd.Series({"gripping": 1.0, "tender": 0.5, "slow": -0.4, "muddled": -1.0}).sample(
    1000, replace=True, random_state=1
)
genres = pd.Series({"comedy": 0.0, "drama": 0.4, "horror": -0.5}).sample(1000, replace=True, random_state=2)
subjects = random.choice(["a heist", "a wedding", "two rivals", "a long winter", "an old debt"], 1000)
places = random.choice(["at sea", "in Lisbon", "on a train", "after the war", "in a small town"], 1000)
raw = pd.DataFrame(
    {
        "id": [f"film-{number}" for number in range(1000)],
        "review": "A " + moods.index + " tale of " + subjects + " " + places,
        "genre": genres.index,
        "released": pd.Timestamp("1990-01-01") + pd.to_timedelta(random.integers(12_000, size=1000), "D"),
        "minutes": pd.Series(random.integers(80, 160, 1000), dtype="Int64").mask(random.random(1000) < 0.1),
    }
)
raw[STARS] = votes_for(3 + moods.to_numpy() + genres.to_numpy())
raw.to_csv("films.csv", index=False)

"""Find the films whose ratings are likely to be wrong, and those that most need more votes (see make_films.py)."""

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import streamhash as sh

data = sh.read("exports", labels="stars_*", ids="film")
features, votes, films = data.features.compute(), data.labels.compute(), data.ids.compute()

# So that there is something to find, 20 films get their stars in reverse, and every other film keeps only a few votes.
random = np.random.default_rng(0)
votes[::2] = random.multinomial(random.integers(2, 10, len(votes[::2])), votes[::2] / votes[::2].sum(1, keepdims=True))
far_from_middle = np.abs(votes @ np.arange(-2, 3) / votes.sum(axis=1)) > 0.6
spoiled = random.choice(np.flatnonzero(far_from_middle & (votes.sum(axis=1) > 10)), 20, replace=False)
votes[spoiled] = votes[spoiled, ::-1]

# A model agrees with the rows that it has stored, so each row is predicted by one that has not seen it.
n_votes, predicted = votes.sum(axis=1), np.empty(votes.shape)
for train, test in KFold(5, shuffle=True, random_state=0).split(features):
    model = sh.NeuralHashLDL(hidden=64, epochs=40).fit(features[train], votes[train], sample_weight=n_votes[train])
    predicted[test] = model.predict(features[test])

rows = pd.DataFrame({"votes": n_votes.astype(int)}, index=pd.Index(films, name="film"))
rows["kl_divergence"] = sh.metrics.kl_divergence(votes, predicted, per_row=True)

# A few votes differ from any prediction by chance. Twice the votes times the divergence is the G statistic, which
# allows for that: where the prediction is right, it is about the number of labels less one, whatever the votes.
rows["surprise"] = 2 * n_votes * rows["kl_divergence"]
doubtful = rows.nlargest(20, "surprise")
print("Likely to be mislabelled:", doubtful.head().round(2), sep="\n")
print(f"{doubtful.index.isin(films[spoiled]).sum()} of the top 20 are among the 20 spoiled films.\n")

# The squared error of the shares of n votes is (1 − Σ p²) / n. This is how much one more vote takes off that.
rows["gain"] = (1 - (predicted**2).sum(axis=1)) / (n_votes * (n_votes + 1))
print("Most worth new votes:", rows.nlargest(5, "gain").round(2), sep="\n")

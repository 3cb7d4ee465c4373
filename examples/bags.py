"""Say which digits a sheet of handwriting holds, without ever being told which image shows which.

The images are the optical digits that come with scikit-learn (Alpaydin and Kaynak, UCI repository).
"""

import tempfile

import numpy as np
from sklearn.datasets import load_digits

import streamhash as sh

images, digits = load_digits(return_X_y=True)
sheets = np.array_split(np.random.default_rng(0).permutation(len(images)), 700)  # of 2 or 3 images each
bags = [images[sheet] for sheet in sheets]
labels = np.array([np.isin(np.arange(10), digits[sheet]) for sheet in sheets])

with tempfile.TemporaryDirectory() as store:
    sh.MIMLH().fit(bags[:600], labels[:600], store=store)
    model = sh.load(store)

for truth, predicted in zip(labels[600:605], model.predict(bags[600:605]), strict=True):
    print(f"holds {np.flatnonzero(truth)}, predicted {np.flatnonzero(predicted)}")
print(f"Average precision on 100 new sheets: {model.score(bags[600:], labels[600:]):.3f} ({model.hasher_} hashing)")

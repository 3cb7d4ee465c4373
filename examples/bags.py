"""Say which digits a sheet of handwriting holds, without ever being told which image shows which.

The images are the optical digits that come with scikit-learn (Alpaydin and Kaynak, UCI repository). The plot that
it leaves in the current folder needs Matplotlib.
"""

import numpy as np
from sklearn.datasets import load_digits

import streamhash as sh

images, digits = load_digits(return_X_y=True)
sheets = np.array_split(np.random.default_rng(0).permutation(len(images)), 700)  # of 2 or 3 images each
bags = [images[sheet] for sheet in sheets]
labels = np.array([np.isin(np.arange(10), digits[sheet]) for sheet in sheets])

model = sh.NeuralHashMIML().fit(bags[:600], labels[:600])
for truth, predicted in zip(labels[600:605], model.predict(bags[600:605]), strict=True):
    print(f"holds {np.flatnonzero(truth)}, predicted {np.flatnonzero(predicted)}")
print(f"Average precision on 100 new sheets: {model.score(bags[600:], labels[600:]):.3f}")

scores = np.split(model.instance_scores(bags[600:]), np.cumsum([len(bag) for bag in bags[600:-1]]))
found = [
    digits[sheet[own[:, digit].argmax()]] == digit
    for sheet, own in zip(sheets[600:], scores, strict=True)
    for digit in set(digits[sheet])
]
print(f"The top image for a digit on a sheet shows that digit: {np.mean(found):.0%}")
sh.plot_instances(model, bags[1], "instances.png", names=[f"image of a {digit}" for digit in digits[sheets[1]]])

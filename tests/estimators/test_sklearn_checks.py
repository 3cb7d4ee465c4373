"""scikit-learn's own checks of estimators, and the parts of it that users combine ours with."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from oracles import make_bags, make_data
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator, parametrize_with_checks

import streamhash as sh

pytestmark = pytest.mark.filterwarnings("ignore::streamhash.StreamhashWarning")  # the checks fit noise
X, y = make_data()


def two_columns(y):
    """The checks give classes or numbers. Nearly all of them would stop at that, and so check nothing."""
    if y is None:
        return None
    y = np.real(np.asarray(y)).astype(float)
    first = y.reshape(len(y), -1 if len(y) else 1)[:, 0]
    high = first > first.min(initial=np.inf)
    return np.column_stack([high, ~high]).astype(int)


class TakesClasses:
    def fit(self, X, y):
        return super().fit(X, two_columns(y))

    def score(self, X, y):
        return super().score(X, two_columns(y))


class BCLDL(TakesClasses, sh.BCLDL):
    pass


class BCTable(TakesClasses, sh.BCTable):
    pass


class RidgeHashLDL(TakesClasses, sh.RidgeHashLDL):
    pass


class NeuralHashLDL(TakesClasses, sh.NeuralHashLDL):
    pass


class MIMLH(sh.MIMLH):
    """Takes each row for a bag of one instance."""

    @staticmethod
    def bags(X):
        return sh.Bags(X, np.arange(1 + (X.shape[0] if sparse.issparse(X) else len(np.asarray(X)))))

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags

    def fit(self, X, y):
        return super().fit(self.bags(X), two_columns(y))

    def predict(self, X):
        return super().predict(self.bags(X))

    def decision_function(self, X):
        return super().decision_function(X if isinstance(X, sh.Bags) else self.bags(X))

    def score(self, X, y):
        return super().score(self.bags(X), two_columns(y))


WORDING = "it is refused, but not in scikit-learn's words"
WRONG_TYPE = "it is refused with a TypeError, as released, where the check wants a ValueError"


def expected_failures(estimator):
    reasons = {
        "check_complex_data": WRONG_TYPE,
        "check_dtype_object": f"numbers in an object array are read; as for a dict among them, {WORDING}",
        "check_n_features_in_after_fitting": WORDING,
    }
    if isinstance(estimator, sh.WTAHasher):
        return reasons | {
            "check_estimators_empty_data_messages": "fit uses only the number of columns, so it needs no rows",
            "check_estimators_nan_inf": "fit reads no values, and transform refuses NaN",
            "check_fit2d_1feature": WORDING,
        }
    if isinstance(estimator, sh.NeuralHashClassifier):
        steps = "gradient steps on a row of weight 2 are not those on two rows"
        reasons |= {f"check_sample_weight_equivalence_on_{kind}_data": steps for kind in ("dense", "sparse")}
        return reasons | {
            "check_estimators_empty_data_messages": WORDING,
            "check_requires_y_none": WRONG_TYPE,
            "check_supervised_y_2d": "a single column is a label set, and classes in one are refused with advice",
        }
    one_column = "sparse rows work, but the check wants their predictions to have one column"
    return reasons | {
        "check_estimators_empty_data_messages": WORDING,
        "check_requires_y_none": WRONG_TYPE,
        "check_estimator_sparse_array": one_column,
        "check_estimator_sparse_matrix": one_column,
    }


ESTIMATORS = [
    BCLDL(n_bits=4),
    BCTable(n_bits=3),
    RidgeHashLDL(n_bits=8),
    NeuralHashLDL(n_bits=8, hidden=4, epochs=2),
    sh.NeuralHashClassifier(n_bits=32, hidden=16, epochs=20),
    MIMLH(n_hashes=4, hasher="hyperplane", standardize=False),
    sh.WTAHasher(n_hashes=8, window=2),
]


@pytest.mark.slow
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", [sh.BCLDL(n_bits=2), sh.MIMLH()], ids=repr)
@pytest.mark.filterwarnings("ignore")
def test_the_checks_start_on_the_classes_themselves(estimator):
    assert "passed" in {result["status"] for result in check_estimator(estimator, on_fail=None, legacy=False)}


@pytest.mark.parametrize("model", [sh.BCLDL(n_bits=70), sh.WTAHasher(n_hashes=20)], ids=repr)
def test_set_output(model):
    frame = pd.DataFrame(X, index=np.arange(len(X)) + 7).add_prefix("f")
    expected = make_pipeline(StandardScaler(), sklearn.clone(model)).fit(X, y).transform(X)
    codes = make_pipeline(StandardScaler(), sklearn.clone(model)).set_output(transform="pandas").fit_transform(frame, y)
    name = type(model).__name__.lower()
    pd.testing.assert_frame_equal(codes, pd.DataFrame(expected, frame.index, [f"{name}0", f"{name}1"]))


def test_a_pipeline_scores_with_metadata_routing():
    weights, (bags, labels) = np.arange(len(X)) % 3, make_bags(30)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(sh.BCLDL()).fit(X, y)
        shared = np.minimum(y, pipeline.predict(X)).sum(axis=1)
        assert pipeline.score(X, y) == pytest.approx(shared.mean())
        pipeline[-1].set_score_request(sample_weight=True)
        assert pipeline.score(X, y, sample_weight=weights) == pytest.approx(np.average(shared, weights=weights))
        of_bags = make_pipeline(sh.MIMLH(n_hashes=8)).fit(bags, labels)
        assert of_bags.score(bags, labels) == of_bags[-1].score(bags, labels)
    with pytest.raises(ValueError, match="sample_weight row 0 is -1"):
        pipeline[-1].score(X, y, weights - 1)


def test_classes_in_a_1d_array_get_true_advice():
    classes = y.argmax(axis=1)
    with pytest.raises(ValueError, match=r"shape \(300,\).*pandas.get_dummies"):
        sh.BCLDL().fit(X, classes)
    assert (sh.BCLDL().fit(X, pd.get_dummies(classes)).predict(X).argmax(axis=1) == classes).mean() > 0.7

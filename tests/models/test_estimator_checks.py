"""scikit-learn's estimator checks. They pass 2-D tables, which an adapter converts to windows."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import estimator_checks_generator

import faultlib as fl
from tests.models.helpers import get_class_name


def convert_table_to_windows(X):
    """Return one window per row. Each column sets the offset and amplitude of one channel."""
    table = np.asarray(X)
    if table.ndim != 2:
        return X
    offsets = (table.astype(float) if table.dtype == object else table)[:, :, None]
    return offsets + (1.1 + np.tanh(offsets / 2)) * np.sin(np.arange(64) ** 2) / 10


class TableInputMixin:
    def fit(self, X, y):
        return super().fit(convert_table_to_windows(X), y)

    def predict_proba(self, X):
        return super().predict_proba(convert_table_to_windows(X))

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags


class TableTransformerMixin(TableInputMixin):
    def transform(self, X):
        return super().transform(convert_table_to_windows(X))


# The pickle check requires classes at module level.
class TableSpectrumClassifier(TableTransformerMixin, fl.SpectrumClassifier): ...


class TableCyclicClassifier(TableTransformerMixin, fl.CyclicClassifier): ...


class TableCyclicNet(TableTransformerMixin, fl.CyclicNet): ...


class TableRelabeled(TableInputMixin, fl.Relabeled): ...


class TableHBSCMCCNN(TableTransformerMixin, fl.HBSCMCCNN): ...


class TableSoftmaxCNN(TableTransformerMixin, fl.SoftmaxCNN): ...


class TableAutoencoderClassifier(TableTransformerMixin, fl.AutoencoderClassifier): ...


class TableDeepClustering(TableTransformerMixin, fl.DeepClustering): ...


class TableWSCCNN(TableTransformerMixin, fl.WSCCNN): ...


NETWORK_PARAMETERS = {"keep_amplitude": True, "steps": 2, "batch_size": 16, "precision": "float32"}
IMAGE_PARAMETERS = {"carrier_hz": np.linspace(200, 300, 8), "n_cyclic": 8, "patch_size": 8}
MODELS = [
    TableSpectrumClassifier(keep_amplitude=True),
    TableCyclicClassifier(keep_amplitude=True),
    TableCyclicNet(keep_amplitude=True),
    TableRelabeled(TableSpectrumClassifier(keep_amplitude=True)),
    TableHBSCMCCNN(**NETWORK_PARAMETERS),
    TableSoftmaxCNN(**NETWORK_PARAMETERS),
    TableAutoencoderClassifier(**NETWORK_PARAMETERS),
    TableDeepClustering(**NETWORK_PARAMETERS),
    TableWSCCNN(
        **NETWORK_PARAMETERS, **IMAGE_PARAMETERS, patch_overlap=0, fs=1000, learning_rate=0.01
    ),
]
# These checks require scikit-learn's exact messages. The models raise InputError with their own.
MESSAGE_CHECKS = (
    "check_complex_data",
    "check_estimators_empty_data_messages",
    "check_n_features_in_after_fitting",
)
# These allow an error of 1e-7, but a network's float32 rounding depends on the batch size.
BATCH_INVARIANCE_CHECKS = (
    "check_methods_subset_invariance",
    "check_methods_sample_order_invariance",
)
# This requires SciPy's array API mode, which the models do not support.
ARRAY_API_CHECK = "check_array_api_input"
CONVERGENCE_STEP_COUNT = 150


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", MODELS, ids=get_class_name)
def test_model_passes_estimator_checks(model):
    is_network, completed_checks = hasattr(model, "steps"), set()
    for estimator, check in estimator_checks_generator(model):
        name = check.func.__name__
        if name == ARRAY_API_CHECK or (is_network and name in BATCH_INVARIANCE_CHECKS):
            continue
        if is_network and name == "check_classifiers_train":
            if name in completed_checks:  # the slow repetitions on read-only input
                continue
            estimator = clone(estimator).set_params(steps=CONVERGENCE_STEP_COUNT)
        if name in MESSAGE_CHECKS:
            with pytest.raises(AssertionError) as raised:
                check(estimator)
            assert isinstance(raised.value.__context__, fl.InputError)
        else:
            check(estimator)
        completed_checks.add(name)
    assert len(completed_checks) > 40

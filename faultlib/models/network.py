"""CyclicNet's layers, as one function of the weights.

The function uses only operations that numpy and torch have in common. Pre-training runs it in
torch. `faultlib.diagnose` runs it in numpy, so this module must import neither torch nor
scikit-learn.
"""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from faultlib.core.labels import PARTS
from faultlib.spectra.features import N_NETWORK_FEATURES

WEIGHTS_PATH = Path(__file__).with_name("cyclicnet.safetensors")
# The hidden layer widths per candidate and per part, and the sizes of the two embeddings.
_CANDIDATE_WIDTH = 96
_PART_WIDTH = 96
_COARSE_EMBEDDING_SIZE = 8
_FINE_EMBEDDING_SIZE = 16
# The input and output size of each layer. The keys are the tensor names in the weights file, and
# their order is the layout of a saved model's weight vector.
_LAYER_SIZES = {
    "read": (N_NETWORK_FEATURES, _CANDIDATE_WIDTH),
    "weigh": (_CANDIDATE_WIDTH, _CANDIDATE_WIDTH),
    "pool": (2 * _CANDIDATE_WIDTH, _PART_WIDTH),
    "compare": (2 * _PART_WIDTH, _PART_WIDTH),
    "decide": (_PART_WIDTH, _PART_WIDTH),
    "part": (_PART_WIDTH, 1),
    "coarse": (_PART_WIDTH, _COARSE_EMBEDDING_SIZE),
    "faulty": (_PART_WIDTH, 1),
    "fine": (len(PARTS) * _PART_WIDTH, _FINE_EMBEDDING_SIZE),
}
# The last row of a layer's matrix is its bias.
WEIGHT_SHAPES = {name: (inputs + 1, outputs) for name, (inputs, outputs) in _LAYER_SIZES.items()}
# A learned embedding per part, which identifies a candidate's part to the shared layers.
WEIGHT_SHAPES["which part"] = (len(PARTS), _CANDIDATE_WIDTH)


class NetworkOutputs(NamedTuple):
    """The result of `run_network`, as numpy arrays or torch tensors.

    Attributes
    ----------
    parts : (item, part)
        The logit of a fault in each part.
    faulty : (item,)
        The logit of a fault in any part.
    coarse : (item, 8)
        The embedding of the shallow branch, which separates healthy from faulty.
    fine : (item, 16)
        The embedding of the deep branch, which separates the parts.
    """

    parts: Any
    faulty: Any
    coarse: Any
    fine: Any


def run_network(weights: Mapping[str, Any], features: Any, xp: Any = np) -> NetworkOutputs:
    """Compute the forward pass.

    Parameters
    ----------
    weights : mapping
        An array for each key of `WEIGHT_SHAPES`.
    features : array, (item, part, candidate, feature)
        From `faultlib.spectra.features.extract_network_features`.
    xp : module
        The array namespace of ``weights`` and ``features``: numpy or torch.

    Returns
    -------
    NetworkOutputs
    """

    def linear(name: str, x: Any) -> Any:
        matrix, bias = weights[name][:-1], weights[name][-1]
        rows = x.reshape(-1, x.shape[-1])
        return (rows @ matrix + bias).reshape(*x.shape[:-1], -1)

    def relu(x: Any) -> Any:
        return x.clip(min=0)

    # All candidates of all parts share these layers, so training on one part benefits the others.
    candidates = relu(linear("read", features) + weights["which part"][:, None])
    candidates = relu(linear("weigh", candidates))
    pooled = xp.concatenate([xp.amax(candidates, 2), candidates.mean(2)], axis=-1)
    shallow = relu(linear("pool", pooled))

    # One part's lines can be another's sidebands, so each part also gets the mean of the others.
    other_parts = (shallow.sum(1)[:, None] - shallow) / (len(PARTS) - 1)
    compared = relu(linear("compare", xp.concatenate([shallow, other_parts], axis=-1)))
    deep = shallow + relu(linear("decide", compared))
    return NetworkOutputs(
        parts=linear("part", deep)[..., 0],
        faulty=linear("faulty", xp.amax(deep, 1))[:, 0],
        coarse=linear("coarse", xp.amax(shallow, 1)),
        fine=linear("fine", deep.reshape(len(deep), -1)),
    )


@cache
def load_pretrained_weights() -> dict[str, np.ndarray]:
    """Load the weights that ship with faultlib, which were trained on simulated data only."""
    return safetensors.numpy.load_file(WEIGHTS_PATH)


def pack_weights(weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """Concatenate all weights into the float32 vector that a saved model stores."""
    return np.concatenate([weights[name].ravel() for name in WEIGHT_SHAPES], dtype=np.float32)


def unpack_weights(vector: np.ndarray) -> dict[str, np.ndarray]:
    """Split a vector from `pack_weights` into its arrays."""
    weights, start = {}, 0
    for name, shape in WEIGHT_SHAPES.items():
        stop = start + math.prod(shape)
        weights[name] = vector[start:stop].reshape(shape)
        start = stop
    return weights

"""Analysis of a model's embedding: t-SNE maps and nearest-neighbour statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from openTSNE import TSNEEmbedding, affinity, initialization
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_chunked

from faultlib.core.dataset import Windows
from faultlib.core.labels import is_labeled
from faultlib.core.locations import WindowLocations
from faultlib.core.validation import InputError, validate_positive, validate_type

# A perplexity of p uses 3 p neighbours, so this count permits a perplexity of 1.
_MIN_POINT_COUNT = 4
# Further principal components hardly change Euclidean distances. PCA does not preserve L1.
_PCA_COMPONENT_COUNT = 50
# From this point count on, neighbours are approximated with a forest of random projection trees.
_APPROXIMATE_POINT_COUNT = 1000
_TREE_COUNT = 10
# Stages of (exaggeration, iterations). openTSNE's default is 750 iterations, of which the last 300
# only move clusters apart. A warm start already has the global structure.
_COLD_START_SCHEDULE = ((12, 125), (1, 300))
_WARM_START_SCHEDULE = ((4, 20), (1, 50))
# Size of one chunk of the distance matrix.
_WORKING_MEMORY_MIB = 64


def tsne(
    model: Any, windows: Windows, *, perplexity: float = 30.0, random_state: int | None = 0
) -> pd.DataFrame:
    """Project a model's embedding of the windows to two dimensions with t-SNE.

    Parameters
    ----------
    model : fitted estimator
        Its ``transform`` gives the embedding. Distances are measured in the model's ``metric``:
        L1 for the Siamese networks, and Euclidean for the rest.
    windows : Windows
    perplexity : float
        The effective number of neighbours of each window.
    random_state : int or None
        The same seed gives the same map.

    Returns
    -------
    DataFrame
        ``windows.table`` with the ``predicted`` label, and ``x`` and ``y``, which have no unit.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> model = fl.SpectrumClassifier().fit(windows, windows.labels)
    >>> fl.tsne(model, windows)[["x", "y"]].shape
    (66, 2)
    """
    if len(windows) < _MIN_POINT_COUNT:
        raise InputError(
            f"There are {len(windows)} windows; t-SNE needs {_MIN_POINT_COUNT}. Use a smaller hop."
        )
    points = compute_tsne(
        np.asarray(model.transform(windows)),
        getattr(model, "metric", "euclidean"),
        perplexity=validate_positive("perplexity", perplexity),
        random_state=random_state,
    )
    table = windows.table.assign(predicted=model.predict(windows), x=points[:, 0], y=points[:, 1])
    table.attrs["simulated"] = windows.simulated
    return table


def compute_tsne(
    features: np.ndarray,
    metric: str,
    *,
    perplexity: float = 30.0,
    random_state: int | None = 0,
    initial_points: np.ndarray | None = None,
) -> np.ndarray:
    """Return the t-SNE coordinates, shape (point, 2), of ``features``, shape (point, feature).

    A warm start from ``initial_points``, an earlier map of the same rows, takes a fifth of the
    time, and keeps unchanged clusters in position.
    """
    point_count = len(features)
    if point_count < _MIN_POINT_COUNT:
        return np.c_[np.arange(point_count), np.zeros(point_count)]
    if not np.ptp(features, axis=0).any():
        return np.zeros((point_count, 2))
    rng = np.random.RandomState(random_state)
    if metric == "euclidean" and min(features.shape) > _PCA_COMPONENT_COUNT:
        features = PCA(_PCA_COMPONENT_COUNT, random_state=rng).fit_transform(features)
    is_approximate = point_count >= _APPROXIMATE_POINT_COUNT
    affinities = affinity.PerplexityBasedNN(
        features,
        perplexity=min(perplexity, (point_count - 1) / 3),
        metric=metric,
        random_state=rng,
        method="annoy" if is_approximate else "exact",
        knn_kwargs={"n_trees": _TREE_COUNT} if is_approximate else None,
    )
    if initial_points is None:
        # The column of zeros gives a single feature its second component.
        start = initialization.pca(np.c_[features, np.zeros(point_count)], random_state=rng)
        schedule = _COLD_START_SCHEDULE
    else:
        start = np.array(initial_points, dtype=float)
        schedule = _WARM_START_SCHEDULE
    points = TSNEEmbedding(start, affinities, negative_gradient_method="auto", random_state=rng)
    for exaggeration, iterations in schedule:
        points.optimize(iterations, exaggeration=exaggeration, inplace=True)
    return np.array(points)


def neighbours(
    models: Mapping[str, Any], windows: Windows, *, among: Windows | None = None
) -> pd.DataFrame:
    """Measure how often a window's nearest neighbour in an embedding shares its bearing or label.

    This quantifies a t-SNE map. Distances are measured in the embedding, not in the map.

    Parameters
    ----------
    models : dict
        Fitted models by name, each with a ``transform``.
    windows : Windows
        The query windows. For an unbiased result, the models must not have been fitted on them.
    among : Windows, optional
        Additional candidate neighbours, such as the training set of the same split.

    Returns
    -------
    DataFrame
        A row for each model. Fractions are from 0 to 1, and all labels have equal weight.

        - ``own_bearing``: the nearest window that shares no sample is of the same bearing.
        - ``same_label``: the nearest labelled window of another bearing has the same label. A
          label that only one bearing has is ignored; if all are, this is NaN.
        - ``bearings``: their number, as in `Windows.groups`: a recording without a ``bearing_id``
          counts as one, and so do bearings that were recorded together.
        - ``simulated``: whether the windows are simulated.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.planetary(n_bearings=2).windows(seconds=2)
    >>> neighbours({"CyclicNet": fl.CyclicNet.pretrained()}, windows)["same_label"].tolist()
    [1.0]
    """
    validate_type(models, Mapping, "a dict such as {'cyclic': model}")
    validate_type(windows, Windows, "Windows, which know their bearings")
    candidates = windows if among is None else windows.followed_by(among)
    locations = WindowLocations.from_windows(candidates)
    rows = {
        name: _compute_match_rates(model, candidates, locations, len(windows))
        for name, model in models.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.assign(bearings=len(np.unique(locations.bearing)), simulated=candidates.simulated)


def _compute_match_rates(
    model: Any, candidates: Windows, locations: WindowLocations, query_count: int
) -> dict[str, float]:
    """Return ``own_bearing`` and ``same_label`` for the first ``query_count`` candidates."""
    bearing, start, stop = locations.bearing, locations.start, locations.stop
    label = pd.factorize(candidates.labels)[0]
    has_label = is_labeled(candidates.labels)

    def match_chunk(distances: np.ndarray, offset: int) -> np.ndarray:
        query = np.arange(offset, offset + len(distances))[:, None]
        same_bearing = bearing[query] == bearing
        overlaps = (start[query] < stop) & (start < stop[query])
        own_bearing = _compute_nearest_match_fraction(distances, ~overlaps, same_bearing)
        same_label = _compute_nearest_match_fraction(
            distances, has_label & ~same_bearing, label[query] == label
        )
        return np.column_stack([own_bearing, same_label])

    embedding = np.asarray(model.transform(candidates))
    chunks = pairwise_distances_chunked(
        embedding[:query_count],
        embedding,
        reduce_func=match_chunk,
        metric=getattr(model, "metric", "euclidean"),
        working_memory=_WORKING_MEMORY_MIB,
    )
    table = pd.DataFrame(np.vstack(list(chunks)), columns=["own_bearing", "same_label"])
    return table.groupby(label[:query_count]).mean().mean().to_dict()


def _compute_nearest_match_fraction(
    distances: np.ndarray, allowed: np.ndarray, matches: np.ndarray
) -> np.ndarray:
    """Return, per row, the fraction of the nearest ``allowed`` columns that are in ``matches``.

    It is NaN if no allowed column matches. Ties are averaged, so that the score of a constant
    embedding does not depend on the order of the windows.
    """
    distances = np.where(allowed, distances, np.inf)
    nearest = distances == distances.min(axis=1, keepdims=True)
    fractions = (nearest & matches).sum(axis=1) / nearest.sum(axis=1)
    return np.where((allowed & matches).any(axis=1), fractions, np.nan)

"""Feature spaces: distances between segments, their thresholds, and representative windows."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import euclidean_distances, pairwise_distances, pairwise_distances_argmin_min

from faultlib.core.labels import get_classes
from faultlib.relabel.segments import Segment, compute_centers

# The fraction of a class's windows that lie within its radius.
_RADIUS_QUANTILE = 0.95
# Maximum number of windows from which the nearest-neighbor distance is estimated.
_MAX_SCATTER_WINDOWS = 1000


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """The windows' features, with a metric.

    Attributes
    ----------
    name : {"spectrum", "embedding"}
    features : array, (window, feature)
    metric : str
        A metric name of scikit-learn's ``pairwise_distances``.
    fixed_threshold : float or None
        The minimum linkage threshold. None if the features have no unit, in which case it is
        estimated from the labels.
    """

    name: str
    features: np.ndarray
    metric: str
    fixed_threshold: float | None

    def compute_distances(self, segments: list[Segment]) -> np.ndarray:
        """Return the distances between the segments' centers, (segment, segment)."""
        return pairwise_distances(compute_centers(segments, self.features), metric=self.metric)

    def compute_min_threshold(self, labels: np.ndarray) -> float:
        """Return ``fixed_threshold``, or else the class radius under ``labels``, (window,)."""
        if self.fixed_threshold is not None:
            return self.fixed_threshold
        center_distances = []
        # If every label was discarded as suspect, all windows form one class.
        for members in [labels == label for label in get_classes(labels)] or [slice(None)]:
            points = self.features[members]
            center = np.median(points, axis=0, keepdims=True)
            center_distances.append(pairwise_distances(points, center, metric=self.metric))
        radius = np.quantile(np.concatenate(center_distances), _RADIUS_QUANTILE)
        return max(float(radius), float(np.finfo(np.float32).eps))

    def find_outliers(
        self, features: np.ndarray, reference_mask: np.ndarray, threshold: float
    ) -> np.ndarray:
        """Return a mask of the rows of ``features`` that are far from every reference window.

        ``threshold`` applies to segment centers. Single windows scatter more, so the median
        nearest-neighbor distance of the windows in ``reference_mask`` is added to it.
        """
        references = self.features[reference_mask]
        sample = references[:: len(references) // _MAX_SCATTER_WINDOWS + 1]
        sorted_distances = np.sort(pairwise_distances(sample, metric=self.metric), axis=1)
        # Column 0 is the distance of a window to itself, which is used only if it is alone.
        scatter = float(np.median(sorted_distances[:, :2].max(axis=1)))
        distances = pairwise_distances_argmin_min(features, references, metric=self.metric)[1]
        return distances > threshold + scatter


@dataclass(frozen=True, eq=False)
class Similarity:
    """The criteria by which two segments are linked.

    Attributes
    ----------
    space : FeatureSpace
        Applies to every pair of segments.
    uses_verdicts : bool
        Whether the segments' fault lines and impacts also link and separate them.
    impact_space : FeatureSpace or None
        A second space, which can link two segments that both have impacts.
    """

    space: FeatureSpace
    uses_verdicts: bool
    impact_space: FeatureSpace | None = None


def select_representatives(
    points: np.ndarray, labeled_points: np.ndarray, weights: np.ndarray, count: int
) -> list[int]:
    """Return the indices of at most ``count`` of ``points``, by greedy facility location.

    Each selection most reduces the sum, with ``weights``, of the points' squared Euclidean
    distances to the nearest point that is labelled or already selected.
    """
    squared_distances = euclidean_distances(points, squared=True)
    if len(labeled_points):
        costs = pairwise_distances_argmin_min(points, labeled_points)[1] ** 2
    else:
        costs = np.full(len(points), squared_distances.max())
    selected: list[int] = []
    for _ in range(min(count, len(points))):
        gains = np.maximum(costs - squared_distances, 0) @ weights
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        costs = np.minimum(costs, squared_distances[selected[-1]])
    return selected

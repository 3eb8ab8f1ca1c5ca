"""HB-SC-MCCNN: a Siamese CNN with one branch and one contrastive loss per label level.

It follows "Intelligent Early Fault Diagnosis of Space Flywheel Rotor System". In order: the
multi-channel CNN (Table 2), the hierarchical branches (Figure 5), the contrastive loss (Eqs. 2-4),
and the estimator. `NetworkClassifier.fit` calls the estimator's `_build_network`, minimizes its
`_build_objective`, and then calls its `_finish_stage`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from torch import nn
from torch.nn import functional

from faultlib.core.labels import count_levels, get_labels_at_level
from faultlib.core.validation import InputError, validate_choice, validate_positive
from faultlib.models.base import ModelInput, subsample_evenly
from faultlib.models.training import NetworkClassifier, Objective, iter_balanced_batches

# From Table 2: output channels per block, kernel size, embedding size and dropout rate.
BLOCK_WIDTHS = (32, 64, 128, 256)
KERNEL_SIZE = 11
EMBEDDING_SIZE = 128
DEFAULT_DROPOUT = 0.5
# Longer windows are randomly cropped to this many samples in training, to bound a step's cost.
_MAX_CROP_LENGTH = 2048
# Scales embeddings so that initial L1 distances are below Q, where the repulsion has a gradient.
_EMBEDDING_SCALE = 0.25

LOSS_NAMES = ("cross-entropy", "contrastive")
# The L1 distance scale Q, which the paper does not give. Different classes end about Q apart.
DEFAULT_Q = 10.0
# The log odds of a window at its class's prototype against a class at distance Q.
LOG_ODDS_AT_Q = 10.0
# The paper's constant in the exponent: the repulsion falls to 1/16 at distance Q.
_REPULSION_DECAY = 2.77
# Maximum number of windows per class for a prototype. More would barely change the median.
_MAX_PROTOTYPE_WINDOWS = 256


# The multi-channel CNN


class MCCNN(nn.Module):
    """Four blocks of convolution, ReLU, max pooling by 2 and dropout (Table 2)."""

    def __init__(self, channel_count: int, dropout: float) -> None:
        super().__init__()
        if not isinstance(dropout, int | float | np.floating) or not 0 <= dropout < 1:
            raise InputError(f"dropout is {dropout!r}; pass a rate of at least 0 and below 1.")
        # Conv2d layers of height 1 support the channels-last layout, which is twice as fast.
        self.convolutions = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, (1, KERNEL_SIZE), padding=(0, KERNEL_SIZE // 2))
            for in_channels, out_channels in pairwise((channel_count, *BLOCK_WIDTHS))
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.dropout = BitDropout(dropout)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Map (window, channel, sample) to each block's time average, (window, block width)."""
        x = x[:, :, None, :].contiguous(memory_format=torch.channels_last)
        averages = []
        for convolution in self.convolutions:
            # Max pooling commutes with the ReLU, and pooling first halves the ReLU's work.
            pooled = functional.max_pool2d(convolution(x), (1, 2), ceil_mode=True)
            x = self.dropout(pooled.relu())
            averages.append(x.mean(dim=(2, 3)).float())
        return averages


class BitDropout(nn.Dropout):
    """Standard dropout that draws one random bit per value at a rate of 0.5 on the CPU.

    torch draws a full random number per value, which makes a CPU training step a third slower.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training or self.p != 0.5 or x.device.type != "cpu":
            return super().forward(x)
        random_bytes = torch.randint(256, (math.ceil(x.numel() / 8),), dtype=torch.uint8)
        # Each value is zeroed or doubled, which preserves the mean.
        mask = torch.from_numpy(2 * np.unpackbits(random_bytes.numpy())).to(x.dtype)
        # The product is fastest when the mask has the strides of x.
        return x * mask.as_strided(x.shape, x.stride())


def crop_randomly(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return at most `_MAX_CROP_LENGTH` samples of a batch, from one random offset."""
    offset = rng.integers(max(x.shape[2] - _MAX_CROP_LENGTH, 0) + 1)
    return x[:, :, offset : offset + _MAX_CROP_LENGTH]


# The hierarchical branches


class BranchNetwork(nn.Module):
    """`MCCNN` with one linear branch per hierarchy level (Figure 5).

    The finest level branches from the last block, and each coarser level one block earlier. If
    ``node_counts`` gives the number of nodes per level, each branch also has a softmax head.
    """

    def __init__(
        self, channel_count: int, level_count: int, dropout: float, node_counts: Sequence[int]
    ) -> None:
        super().__init__()
        self.trunk = MCCNN(channel_count, dropout)
        first_block = len(BLOCK_WIDTHS) - level_count
        self.block_indices = [max(0, first_block + level) for level in range(level_count)]
        self.branches = nn.ModuleList(
            nn.Linear(BLOCK_WIDTHS[index], EMBEDDING_SIZE) for index in self.block_indices
        )
        self.heads = nn.ModuleList(nn.Linear(EMBEDDING_SIZE, count) for count in node_counts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map (window, channel, sample) to the embeddings, (window, level, feature)."""
        block_averages = self.trunk(x)
        # bfloat16 is too imprecise for the distances between embeddings.
        with torch.autocast(x.device.type, enabled=False):
            embeddings = [
                branch(block_averages[index])
                for index, branch in zip(self.block_indices, self.branches, strict=True)
            ]
        return _EMBEDDING_SCALE * torch.stack(embeddings, dim=1).relu()

    def compute_logits(self, embedding: torch.Tensor, level: int) -> torch.Tensor:
        """Map one level's embedding to the logits of its softmax head, (window, node)."""
        return self.heads[level](embedding / _EMBEDDING_SCALE)


def compute_node_indices(classes: np.ndarray) -> np.ndarray:
    """Return (level, class): the index of each class's ancestor among the nodes of each level."""
    levels = range(1, count_levels(classes) + 1)
    return np.array(
        [np.unique(get_labels_at_level(classes, level), return_inverse=True)[1] for level in levels]
    )


# The contrastive loss


def compute_contrastive_loss(distance: torch.Tensor, same: torch.Tensor, q: float) -> torch.Tensor:
    """Compute the paper's Eq. 4, with the sign of its second term corrected.

    The loss of one pair is::

        L = Y (2 / Q) E^2 + (1 - Y) 2 Q exp(-2.77 E / Q)

    ``distance`` is E, the L1 distance between the pair's embeddings. ``same`` is Y: true for a
    same-class pair, or the probability of that. Each term is averaged over its own pairs, so
    same-class and different-class pairs have equal total weight.
    """
    different = 1 - same.float()
    attraction = 2 / q * distance**2 * same
    repulsion = 2 * q * torch.exp(-_REPULSION_DECAY / q * distance) * different
    same_count = same.sum().clamp(min=1)
    different_count = different.sum().clamp(min=1)
    return attraction.sum() / same_count + repulsion.sum() / different_count


def compute_all_pairs_loss(
    embedding: torch.Tensor, targets: torch.Tensor, q: float
) -> torch.Tensor:
    """Compute the contrastive loss over all pairs i < j of a batch, with E = |e_i - e_j|_1.

    This equals a Siamese network's loss, and takes only one forward pass per window.
    """
    count = len(targets)
    pair_mask = torch.ones((count, count), dtype=torch.bool, device=targets.device).triu(1)
    distance = (embedding[:, None] - embedding[None]).abs().sum(dim=2)
    same = targets[:, None] == targets[None]
    return compute_contrastive_loss(distance[pair_mask], same[pair_mask], q)


def compute_prototypes(
    embed_windows: Callable[[ModelInput], np.ndarray], X: ModelInput, targets: np.ndarray
) -> np.ndarray:
    """Return (class, ...): each class's median embedding, which minimizes the total L1 distance."""
    prototypes = []
    for target in range(targets.max() + 1):
        indices = subsample_evenly(np.flatnonzero(targets == target), _MAX_PROTOTYPE_WINDOWS)
        prototypes.append(np.median(embed_windows(X[indices]), axis=0))
    return np.stack(prototypes)


# The estimator


@dataclass(kw_only=True, eq=False, repr=False)
class HBSCMCCNN(NetworkClassifier):
    """The hierarchical-branch, similarity-clustering, multi-channel CNN, on raw windows.

    Each level of the label hierarchy has an embedding in which windows of one class have a small
    L1 distance. Prediction descends the hierarchy by the distances to the class prototypes.

    Parameters
    ----------
    hierarchy : bool
        If False, there is one branch, and the class hierarchy is ignored.
    loss : {"contrastive", "cross-entropy"}
        With cross-entropy, each branch predicts with a softmax layer instead of prototypes.
    q : float
        The distance scale Q of the contrastive loss.
    dropout : float
        The fraction of activations that is dropped after each block.
    steps, batch_size, learning_rate : int, int, float
        The training budget, which is independent of the data size. Batches are class-balanced.
        Adam's learning rate warms up and then decays to 0.
    channels : names or indices, optional
        The input channels; by default all. ``[0]`` is the paper's HB-SC-CNN.
    keep_amplitude : bool, or names or indices
        By default each channel of each window is scaled to zero mean and unit variance, so that
        sensor gain is not a confounder. The channels given here (True for all) keep their
        amplitude and offset. The model converts them to the ``units`` of its training windows, and
        refuses a unit of another quantity.
    precision : {"auto", "float32", "bfloat16"}
        The training precision; "auto" is bfloat16 if the processor supports it. Prediction uses
        float32.
    device : str
        A torch device name; "auto" selects a GPU if one is available.
    progress : bool
        Show a text progress bar if training takes more than a few seconds.
    random_state : int or None
        The same seed gives the same model on the same machine with the same thread count.

    Attributes
    ----------
    classes_ : array, (class,)
    network_ : nn.Module
    prototypes_ : array, (level, class, feature)
        The median embedding of each class.
    loss_history_ : list of float
        The loss at each step.

    References
    ----------
    "Intelligent Early Fault Diagnosis of Space Flywheel Rotor System": Table 2 and Eq. 4, whose
    sign is corrected here.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(256))
    >>> model = fl.HBSCMCCNN(steps=5, random_state=0).fit(train, train.labels)
    >>> set(model.predict(test, level=1)) <= {"normal", "fault"}
    True
    """

    metric = "manhattan"

    hierarchy: bool = True
    loss: str = "contrastive"
    q: float = DEFAULT_Q
    dropout: float = DEFAULT_DROPOUT
    steps: int = 600
    batch_size: int = 16
    learning_rate: float = 3e-3

    @property
    def _node_indices(self) -> np.ndarray:
        """(level, class): the node index of each class at each level that has a branch."""
        if self.hierarchy:
            return compute_node_indices(self._class_names)
        return np.arange(len(self.classes_))[None]

    def _build_network(self) -> nn.Module:
        validate_choice("loss", self.loss, LOSS_NAMES)
        validate_choice("hierarchy", self.hierarchy, (True, False))
        nodes = self._node_indices
        node_counts = (nodes.max(axis=1) + 1).tolist() if self.loss == "cross-entropy" else []
        return BranchNetwork(len(self.used_channels_), len(nodes), self.dropout, node_counts)

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        """Return the sum of the levels' losses, each with that level's nodes as its classes."""
        q = validate_positive("q", self.q)
        nodes = self._node_indices
        # A level with a single node has no classes to separate.
        trained_levels = [level for level, row in enumerate(nodes) if row.max() > 0]
        batches = iter_balanced_batches(targets, self.batch_size, rng)

        def compute_loss(step: int) -> torch.Tensor:
            batch = next(batches)
            x = crop_randomly(self._scale_windows(X[batch]), rng)
            embeddings = self.network_(self._to_tensor(x))
            losses = []
            for level in trained_levels:
                embedding = embeddings[:, level]
                batch_nodes = self._to_tensor(nodes[level, targets[batch]])
                if self.loss == "contrastive":
                    losses.append(compute_all_pairs_loss(embedding, batch_nodes, q))
                else:
                    logits = self.network_.compute_logits(embedding, level)
                    losses.append(functional.cross_entropy(logits, batch_nodes))
            return torch.stack(losses).sum()

        return Objective(compute_loss, self.steps)

    def _finish_stage(self, X: ModelInput, targets: np.ndarray) -> None:
        embed_windows = partial(self._map_scaled_chunks, self._compute_level_embeddings)
        self.prototypes_ = compute_prototypes(embed_windows, X, targets).swapaxes(0, 1)

    def _compute_level_embeddings(self, x: np.ndarray) -> np.ndarray:
        """Return the embeddings of all branches, (window, level, feature)."""
        return self._run_inference(self.network_, x)

    def _compute_embedding(self, x: np.ndarray) -> np.ndarray:
        return self._compute_level_embeddings(x)[:, -1]

    def _compute_probabilities(self, x: np.ndarray) -> np.ndarray:
        """Predict top-down, with a softmax over the children of each node.

        P(class) is the product, over the levels, of P(the class's ancestor | its parent).
        """
        embeddings = self._compute_level_embeddings(x)
        log_probabilities = np.zeros((len(x), len(self.classes_)))
        parents = np.zeros(len(self.classes_), dtype=int)
        for level, nodes in enumerate(self._node_indices):
            logits = self._compute_node_logits(embeddings[:, level], level, nodes)
            for parent in np.unique(parents):
                descendants = parents == parent
                siblings = np.unique(nodes[descendants])
                normalizer = logsumexp(logits[:, siblings], axis=1, keepdims=True)
                log_probabilities[:, descendants] += logits[:, nodes[descendants]] - normalizer
            parents = nodes
        return np.exp(log_probabilities)

    def _compute_node_logits(
        self, embedding: np.ndarray, level: int, nodes: np.ndarray
    ) -> np.ndarray:
        """Return the logits of one level, (window, node).

        With the contrastive loss, logit = -LOG_ODDS_AT_Q * E / Q, where E is the L1 distance to
        the nearest prototype among the node's classes.
        """
        if self.loss == "cross-entropy":
            return self._run_inference(lambda x: self.network_.compute_logits(x, level), embedding)
        distance = cdist(embedding, self.prototypes_[level], "cityblock")
        node_distances = [distance[:, nodes == node].min(axis=1) for node in np.unique(nodes)]
        return -np.stack(node_distances, axis=1) * LOG_ODDS_AT_Q / self.q

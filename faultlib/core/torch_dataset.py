"""The torch ``Dataset`` of `Windows.to_torch`. A separate module keeps the torch import lazy."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from faultlib.core.labels import get_classes, validate_labels
from faultlib.core.validation import InputError, format_list

_UNLABELED_TARGET = -1


class WindowDataset(torch.utils.data.Dataset):
    """Pairs of a window's samples and its class index, read on demand.

    Attributes
    ----------
    classes : list of str
        The class name for each index.
    targets : int array, (window,)
        Each window's class index, or -1 if it is unlabeled.
    """

    def __init__(self, windows: Any, labels: Any, classes: Iterable[str] | None) -> None:
        self.windows = windows
        if labels is None:
            labels = windows.labels
            if classes is None:
                # Both subsets of a split reference all recordings, so their class indices agree.
                classes = sorted({item.label for item in windows.recordings if item.label})
        labels = validate_labels(labels, len(windows))
        self.classes = list(get_classes(labels) if classes is None else classes)
        if missing := [name for name in get_classes(labels) if name not in self.classes]:
            raise InputError(
                f"The labels contain {format_list(missing)}, but classes has only "
                f"{format_list(self.classes)}. Add them to classes, or remove those windows."
            )
        index_by_class = {name: index for index, name in enumerate(self.classes)}
        targets = [index_by_class.get(label, _UNLABELED_TARGET) for label in labels]
        self.targets = np.array(targets, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.windows[index].data[0]), int(self.targets[index])

"""`TorchClassifier`: a user's torch network as a faultlib model.

In order: the estimator, the interface to a user's loss, and the functions that construct a user's
module and extract its logits and embedding.
"""

import copy
import inspect
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist, pdist
from scipy.special import softmax
from torch import nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from faultlib.core.runtime import select_device
from faultlib.core.validation import (
    InputError,
    format_count,
    format_list,
    validate_choice,
    validate_positive,
)
from faultlib.models.base import ModelInput, iter_chunks
from faultlib.models.hbsc import (
    DEFAULT_Q,
    LOG_ODDS_AT_Q,
    LOSS_NAMES,
    compute_all_pairs_loss,
    compute_prototypes,
)
from faultlib.models.saving import NOT_STORED_PREFIX
from faultlib.models.training import (
    Objective,
    Schedule,
    build_cosine_schedule,
    iter_balanced_batches,
    use_float32_matmul,
)
from faultlib.models.wsccnn import ImageClassifier

# The tensor name of the saved response to the test signal. No parameter name starts with a dot.
_TEST_RESPONSE_KEY = ".probe"
# Tolerance on that response at loading, relative to its peak. It covers other devices' rounding.
_RESPONSE_TOLERANCE = 1e-3
# A network that is stochastic in evaluation mode draws different numbers on another device, so
# this multiple of the difference between two runs is added to the tolerance.
_RUN_DIFFERENCE_FACTOR = 10
_CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(kw_only=True, eq=False, repr=False)
class TorchClassifier(ImageClassifier):
    """Your own torch network, trained, scored and saved like faultlib's networks.

    Parameters
    ----------
    build : function or class
        ``build(n_channels, n_classes)`` returns an ``nn.Module``. Each fit calls it with seeded
        random generators. Lazy layers, such as ``nn.LazyLinear``, take their size from the input.
    input : {"raw", "wsc", "orders"}
        The samples, (window, channel, sample), with each channel of each window at zero mean and
        unit variance; or the standardized logarithm of the WSC, (window, channel, carrier,
        cyclic), with its cyclic axis in Hz or in shaft orders.
    output : {"logits", "embedding"}
        The network's output: (window, class), before or after a softmax, or (window, feature). If
        it returns several tensors, the first with a matching shape is used. Without logits, a
        window is assigned to the class of the nearest prototype by L1 distance.
    loss : {"cross-entropy", "contrastive"} or function
        The contrastive loss is that of HB-SC-MCCNN. It trains the embedding, so windows are
        classified by prototypes. A function is called as ``loss(output, targets)``, like torch's
        losses. If it has a parameter ``batch``, it also receives a `Batch`, which includes
        unlabeled windows.
    embedding : str, optional
        The submodule or method whose output `transform` returns. The default is the input of the
        layer that computes the logits.
    q : float, optional
        The distance scale of the contrastive loss. The default is twice the mean distance between
        the embeddings of the first batch. The value used is stored in ``q_``.
    optimizer : function or class, optional
        Called as ``optimizer(parameters, lr=learning_rate)``; Adam by default.
    carrier_hz, max_cyclic_hz, wavelet, cycles, n_cyclic, fs
        The image axes, as for `WSCCNN`: by default 150 carriers and 200 columns.
    steps, batch_size, learning_rate, precision, device, progress, random_state
        As for `HBSCMCCNN`, but ``precision`` is float32 by default, which every layer supports.
    channels, keep_amplitude
        As for `HBSCMCCNN`.

    Attributes
    ----------
    network_ : nn.Module
        The trained network.
    classes_ : array, (class,)
    loss_history_ : list of float
        The loss at each step.

    Examples
    --------
    >>> import faultlib as fl
    >>> from torch import nn
    >>> def build(n_channels, n_classes):
    ...     return nn.Sequential(
    ...         nn.Conv1d(n_channels, 16, 64, stride=16), nn.BatchNorm1d(16), nn.ReLU(),
    ...         nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, n_classes),
    ...     )
    >>> train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(1024))
    >>> model = fl.TorchClassifier(build, steps=20).fit(train, train.labels)
    >>> model.transform(test[:5]).shape
    (5, 16)
    """

    build: Any = field(kw_only=False)
    input: str = "raw"
    output: str = "logits"
    loss: Any = "cross-entropy"
    embedding: str | None = None
    q: float | None = None
    optimizer: Any = None
    precision: str = "float32"

    @property
    def uses_unlabeled(self) -> bool:  # type: ignore[override]
        """Whether the loss receives unlabeled windows."""
        return _has_batch_parameter(self.loss)

    @property
    def metric(self) -> str:  # type: ignore[override]
        """The distance metric of the embedding: L1 if the model classifies by prototypes."""
        return "manhattan" if hasattr(self, "prototypes_") else "euclidean"

    def transform(self, X: Any) -> np.ndarray:
        """Compute the embedding, (window, feature), at the layer that ``embedding`` selects."""
        return self._map_input_chunks(self._forward_embedding, self._validate_input(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each of ``classes_``, (window, class)."""
        if hasattr(self, "prototypes_"):
            logits = -cdist(self.transform(X), self.prototypes_, "cityblock") / self.temperature_
        else:
            logits = self._map_input_chunks(self._forward_logits, self._validate_input(X))
        return softmax(logits.astype(float), axis=1)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        # A function's memory address would make a grid's table differ between processes.
        return re.sub(r" at 0x[0-9a-fA-F]+", "", super().__repr__(N_CHAR_MAX))

    # Input

    @property
    def _accepts_any_length(self) -> bool:  # type: ignore[override]
        return self.input == "raw"

    @property
    def _uses_orders(self) -> bool:
        return self.input == "orders"

    def _fit_input(self, X: ModelInput, labels: np.ndarray) -> None:
        self._validate_parameters()
        super()._fit_input(X, labels)
        if self.input != "raw":
            self._fit_image_axes(X)

    def _validate_parameters(self) -> None:
        for name in ("loss", "optimizer"):
            if str(getattr(self, name)).startswith(NOT_STORED_PREFIX):
                raise InputError(
                    f"This model was loaded from a file, which contains no code, so its {name} is "
                    f"missing. To fit it again, first call model.set_params({name}=...)."
                )
        validate_choice("input", self.input, ("raw", "wsc", "orders"))
        validate_choice("output", self.output, ("logits", "embedding"))
        if not callable(self.loss):
            validate_choice("loss", self.loss, LOSS_NAMES)
        if self.loss == "cross-entropy" and self.output == "embedding":
            raise InputError(
                "Cross-entropy requires logits, but output is 'embedding'. Pass "
                "loss='contrastive', or your own loss."
            )
        if self.optimizer is not None and not callable(self.optimizer):
            raise InputError(
                f"optimizer is {self.optimizer!r}; pass a class such as torch.optim.AdamW, or a "
                "function of the parameters and lr."
            )

    def _compute_network_input(self, X: ModelInput) -> np.ndarray:
        """Return the scaled samples or the standardized images."""
        if self.input == "raw":
            return self._scale_windows(X)
        return self._standardize_images(self._compute_images(X))

    def _generate_test_signal(self) -> np.ndarray:
        """Return two inputs that resemble white noise.

        They are an aliased chirp, which does not depend on the version of a random generator.
        """
        channel_shape = (self.length_,) if self.input == "raw" else self._image_shape
        shape = (2, len(self.used_channels_), *channel_shape)
        signal = math.sqrt(2) * np.sin(np.arange(math.prod(shape), dtype=float) ** 2)
        return signal.reshape(shape).astype(np.float32)

    # The network

    def _initialize_weights(self, network: nn.Module) -> None:
        """Keep the weights that ``build`` gave, which may be pre-trained."""

    def _build_network(self) -> nn.Module:
        """Return the user's network after one forward pass, which initializes its lazy layers."""
        class_count = len(self.classes_)
        x = torch.as_tensor(self._generate_test_signal(), device=select_device(self.device))
        try:
            network = _build_module(self.build, x.shape[1], class_count).to(x.device).eval()
            with torch.no_grad():
                output, _ = self._run_network(network, x)
        except InputError:
            raise
        except Exception as error:  # user code can raise any exception
            axes = "sample" if self.input == "raw" else "carrier, cyclic"
            raise InputError(
                f"build({x.shape[1]}, {class_count}) did not return a network that runs on an "
                f"input of shape {tuple(x.shape)}, which is (window, channel, {axes}). "
                f"{type(error).__name__}: {error}"
            ) from error
        if self.output == "logits":
            scores = _extract_class_scores(output, len(x), class_count)
            self.ends_in_softmax_ = _is_softmax_output(scores)
        return network

    def _run_network(self, network: nn.Module, x: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """Return the network's unmodified output, and the embedding (window, feature)."""
        # A contiguous copy, which the network may modify in place or view in any shape.
        dtype = next(network.parameters()).dtype.to_real()
        x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if self.embedding is not None:
            output, embedding = _capture_named_output(network, x, self.embedding)
        elif self.output == "logits":
            output, embedding = _capture_head_input(network, x, len(self.classes_))
        else:
            output = network(x)
            embedding = _extract_tensors(output)[0].reshape(len(x), -1)
        return output, embedding.float()

    def _extract_logits(self, output: Any, window_count: int) -> torch.Tensor:
        """Return the logits (window, class) from the network's output."""
        scores = _extract_class_scores(output, window_count, len(self.classes_))
        if self.ends_in_softmax_:
            # A second softmax would flatten the probabilities and their gradients.
            return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return scores

    def _forward_logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return the logits of ``network_``, (window, class)."""
        output, _ = self._run_network(self.network_, x)
        return self._extract_logits(output, len(x))

    def _forward_embedding(self, x: torch.Tensor) -> torch.Tensor:
        """Return the embedding of ``network_``, (window, feature)."""
        _, embedding = self._run_network(self.network_, x)
        return embedding

    def _map_input_chunks(
        self, function: Callable[[torch.Tensor], torch.Tensor], X: ModelInput
    ) -> np.ndarray:
        """Apply `_forward_logits` or `_forward_embedding` to all windows, in chunks."""
        inputs = map(self._compute_network_input, iter_chunks(X))
        try:
            return np.concatenate([self._run_inference(function, x) for x in inputs])
        except RuntimeError as error:
            if X.shape[2] == self.length_:
                raise
            raise InputError(
                f"The windows have {X.shape[2]} samples, which this network does not accept "
                f"({error}). Use the training length, with data.windows({self.length_})."
            ) from error

    # Training

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        get_inputs = self._prepare_training_inputs(X, targets)
        batches = iter_balanced_batches(targets, self.batch_size, rng)
        unlabeled_indices = np.flatnonzero(targets < 0)
        if not len(unlabeled_indices):
            unlabeled_indices = np.arange(len(X))
        uses_unlabeled = self.uses_unlabeled
        batch_norm_momenta = {
            layer: layer.momentum
            for layer in self.network_.modules()
            if getattr(layer, "track_running_stats", False) and layer.momentum
        }
        user_loss = self.loss
        loss_parameters = []
        if isinstance(user_loss, nn.Module):
            # It can have class weights, which must be on the device, or trainable parameters.
            user_loss = copy.deepcopy(user_loss).to(select_device(self.device))
            loss_parameters = list(user_loss.parameters())

        def compute_loss(step: int) -> torch.Tensor:
            # The initial running variance of 1 would bias a short fit, so the first batches use
            # a cumulative average.
            for layer, momentum in batch_norm_momenta.items():
                layer.momentum = max(momentum, 1 / (step + 1))
            indices = next(batches)
            inputs = self._to_tensor(get_inputs(indices))
            batch_targets = self._to_tensor(targets[indices])
            output, embedding = self._run_network(self.network_, inputs)
            if self.loss == "cross-entropy":
                logits = self._extract_logits(output, len(indices))
                return functional.cross_entropy(logits, batch_targets)
            if self.loss == "contrastive":
                if step == 0:
                    self.q_ = (
                        _estimate_q(embedding) if self.q is None else validate_positive("q", self.q)
                    )
                return compute_all_pairs_loss(embedding, batch_targets, self.q_)
            if not uses_unlabeled:
                return _validate_loss_value(user_loss(output, batch_targets))
            batch = Batch(
                network=self.network_,
                inputs=inputs,
                embedding=embedding,
                unlabeled=self._to_tensor(get_inputs(rng.choice(unlabeled_indices, len(indices)))),
                embed=self._forward_embedding,
                classes=self.classes_,
                step=step,
                steps=self.steps,
            )
            return _validate_loss_value(user_loss(output, batch_targets, batch=batch))

        return Objective(
            compute_loss, self.steps, loss_parameters, requires_two_classes=not uses_unlabeled
        )

    def _prepare_training_inputs(
        self, X: ModelInput, targets: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from indices into ``X`` to network inputs. Images are precomputed."""
        if self.input == "raw":
            return lambda indices: self._scale_windows(X[indices])
        labeled = targets >= 0
        used_indices = np.flatnonzero(labeled | self.uses_unlabeled)
        images = self._compute_training_images(X[used_indices])
        self._fit_image_scaling(images[labeled[used_indices]])
        return lambda indices: self._standardize_images(images[used_indices.searchsorted(indices)])

    def _build_optimizer(
        self, parameters: list[nn.Parameter], step_count: int
    ) -> tuple[torch.optim.Optimizer, Schedule]:
        # The fused Adam of the built-in networks does not support complex parameters.
        build_optimizer = self.optimizer or torch.optim.Adam
        return build_optimizer(parameters, lr=self.learning_rate), build_cosine_schedule(step_count)

    def _finish_stage(self, X: ModelInput, targets: np.ndarray) -> None:
        if self.loss != "contrastive" and self.output == "logits":
            return
        self.prototypes_ = compute_prototypes(self.transform, X, targets)
        distances = pdist(self.prototypes_, "cityblock")
        median = np.median(distances[distances > 0]) if distances.any() else 1.0
        # A user's loss can have any scale, so the median distance between classes replaces Q.
        self.temperature_ = float(median / LOG_ODDS_AT_Q)

    # Saving

    def _export_network(self) -> dict[str, np.ndarray]:
        arrays = super()._export_network()
        arrays[_TEST_RESPONSE_KEY] = self._compute_test_responses(run_count=2)
        try:
            copy.copy(self)._restore_network(dict(arrays))
        except InputError as error:
            raise InputError(
                "The model was not saved, because it could not be loaded again. Either build has "
                "changed since the fit, or training modifies state outside the network's "
                f"parameters and buffers: use register_buffer for that state. {error}"
            ) from error
        return arrays

    def _restore_network(self, arrays: dict[str, np.ndarray]) -> None:
        expected, repeated = arrays.pop(_TEST_RESPONSE_KEY)
        advice = "Pass the build that the model was fitted with."
        if isinstance(self.build, str):
            raise InputError(
                "The file contains a TorchClassifier's weights, but no code. Load it with "
                "fl.load_model(path, build=...); its build was named "
                f"{self.build.removeprefix(NOT_STORED_PREFIX)!r}."
            )
        try:
            super()._restore_network(arrays)
        except (RuntimeError, AttributeError) as error:
            raise InputError(
                f"build returns a network whose layers differ from those saved. {advice} {error}"
            ) from error
        (actual,) = self._compute_test_responses(run_count=1)
        tolerance = _RESPONSE_TOLERANCE * np.abs(expected).max()
        tolerance += _RUN_DIFFERENCE_FACTOR * np.abs(expected - repeated).max()
        if actual.shape != expected.shape or np.abs(actual - expected).max() > tolerance:
            raise InputError(
                "build returns a network that accepts the saved weights but computes a different "
                f"output, as after a change of an activation, a stride or forward(). {advice}"
            )

    def _compute_test_responses(self, run_count: int) -> np.ndarray:
        """Return (run, value): the network's output for the test signal, then its embedding."""

        def compute_response(x: torch.Tensor) -> torch.Tensor:
            # The rounding error of TF32 products on a GPU is about as large as the tolerance.
            with use_float32_matmul():
                output, embedding = self._run_network(self.network_, x)
            output = self._extract_logits(output, len(x)) if self.output == "logits" else embedding
            return torch.cat([output.flatten(), embedding.flatten()]).nan_to_num()

        return self._run_inference(
            lambda x: torch.stack([compute_response(x) for _ in range(run_count)]),
            self._generate_test_signal(),
        )


# The loss


@dataclass(frozen=True)
class Batch:
    """The third argument of a user's loss that has a parameter ``batch``.

    Attributes
    ----------
    network : nn.Module
        In training mode.
    inputs, embedding : tensors, (window, ...) and (window, feature)
        The network's input for the labeled windows, and their embedding.
    unlabeled : tensor, with the shape of ``inputs``
        Randomly drawn unlabeled windows, or labeled windows if all have labels.
    embed : function
        Returns the embedding of any input, as in ``batch.embed(batch.unlabeled)``.
    classes : array, (class,)
        The class of each target index.
    step, steps : int
        The index of the current step, from 0, and the total number of steps.
    """

    network: nn.Module
    inputs: torch.Tensor
    embedding: torch.Tensor
    unlabeled: torch.Tensor
    embed: Callable[[torch.Tensor], torch.Tensor]
    classes: np.ndarray
    step: int
    steps: int


def _has_batch_parameter(loss: Any) -> bool:
    """Return whether ``loss`` has a parameter ``batch``. An invalid signature is an error."""
    if not callable(loss):
        return False
    signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
    has_batch = "batch" in signature.parameters
    try:
        if has_batch:
            signature.bind("output", "targets", batch="batch")
        else:
            signature.bind("output", "targets")
    except TypeError as error:
        raise InputError(
            f"loss has the signature {signature}. Define it as loss(output, targets) or, to "
            "receive unlabeled windows, as loss(output, targets, batch)."
        ) from error
    return has_batch


def _validate_loss_value(value: Any) -> torch.Tensor:
    """Return ``value`` if it is a scalar tensor with a gradient."""
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.requires_grad:
        description = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else repr(value)
        raise InputError(
            f"loss returned {description}. Return a scalar tensor that depends on the network's "
            "parameters: take the mean, and call neither item() nor detach()."
        )
    return value


def _estimate_q(embedding: torch.Tensor) -> float:
    """Return twice the mean L1 distance between an untrained network's embeddings of a batch.

    Initial distances must be below Q, where the repulsion has a gradient. After batch
    normalization they far exceed a fixed Q, and the attraction alone would collapse the embedding.
    """
    mean_distance = torch.pdist(embedding.detach(), p=1).mean().item()
    return 2 * mean_distance if mean_distance else DEFAULT_Q


# The user's module


def _build_module(
    build: Callable[[int, int], Any], channel_count: int, class_count: int
) -> nn.Module:
    """Return the result of ``build``, copied if it shares tensors with state outside the call."""
    if isinstance(build, nn.Module) or not callable(build):
        raise InputError(
            f"build has type {type(build).__name__}, but each fit requires a new network. "
            "Pass a function or class that constructs one: build(n_channels, n_classes)."
        )
    network = build(channel_count, class_count)
    if not isinstance(network, nn.Module):
        raise InputError(f"build returned type {type(network).__name__}; return an nn.Module.")
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise InputError(
            "The network has no trainable parameters. Store its layers in attributes or an "
            "nn.ModuleList, not in a plain list, and leave at least 1 unfrozen."
        )
    # A module or array created outside ``build``, such as a pre-trained backbone, would carry
    # training from one fit to the next, and leak test data into later folds. Not every module
    # supports deepcopy, so it is copied only if it shares memory with a second instance.
    second_network = build(channel_count, class_count)
    shared_addresses = _get_tensor_addresses(network) & _get_tensor_addresses(second_network)
    return copy.deepcopy(network) if shared_addresses else network


def _get_tensor_addresses(network: nn.Module) -> set[int]:
    """Return the address of each parameter and buffer. Tensors from one array share an address."""
    addresses = set()
    for tensor in chain(network.parameters(), network.buffers()):
        has_storage = not is_lazy(tensor) and tensor.layout == torch.strided and tensor.numel() > 0
        addresses.add(tensor.data_ptr() if has_storage else id(tensor))
    return addresses


def _extract_tensors(output: Any) -> list[torch.Tensor]:
    """Return the tensors in a module's output, which may be a tensor, tuple, list or dict."""
    if isinstance(output, dict):
        output = list(output.values())
    items = output if isinstance(output, tuple | list) else [output]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    if not tensors:
        raise InputError(f"The network returned type {type(output).__name__}; return a tensor.")
    return tensors


def _extract_class_scores(output: Any, window_count: int, class_count: int) -> torch.Tensor:
    """Return the first tensor in a network's output that has the shape (window, class)."""
    tensors = _extract_tensors(output)
    # The network may have kept or squeezed any axis of length 1.
    squeezed_shape = tuple(size for size in (window_count, class_count) if size != 1)
    for tensor in tensors:
        if tensor.squeeze().shape == squeezed_shape:
            return tensor.reshape(window_count, class_count).float()
    raise InputError(
        f"The network's output has shape {tuple(tensors[0].shape)} for "
        f"{format_count(window_count, 'window')} and {format_count(class_count, 'class')}. End "
        "the network with nn.Linear(..., n_classes) or, if it returns an embedding, pass "
        "output='embedding'."
    )


def _is_softmax_output(scores: torch.Tensor) -> bool:
    """Return whether each row of ``scores`` is non-negative and sums to 1."""
    sums = scores.sum(dim=1)
    return bool((scores >= 0).all()) and torch.allclose(sums, torch.ones_like(sums), atol=1e-4)


def _capture_head_input(
    network: nn.Module, x: torch.Tensor, class_count: int
) -> tuple[Any, torch.Tensor]:
    """Return the network's output, and the input (window, feature) of its classification head.

    The head is the last linear or convolutional layer with ``class_count`` outputs. Its input is
    averaged over any remaining time axis. Without such a layer, the logits are returned instead.
    """
    head_inputs = []

    def record_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        features = (*args, *kwargs.values())[0]
        if isinstance(layer, _CONVOLUTION_TYPES):
            features = features.movedim(1, -1)
        features = torch.atleast_2d(features)
        if len(features) == len(x):
            head_inputs.append(features.reshape(len(x), -1, features.shape[-1]).mean(dim=1))

    with ExitStack() as hooks:
        for layer in network.modules():
            if _count_outputs(layer) == class_count:
                hooks.enter_context(layer.register_forward_pre_hook(record_input, with_kwargs=True))
        output = network(x)
    if head_inputs:
        return output, head_inputs[-1]
    return output, _extract_class_scores(output, len(x), class_count)


def _count_outputs(layer: nn.Module) -> int | None:
    if isinstance(layer, nn.Linear):
        return layer.out_features
    return layer.out_channels if isinstance(layer, _CONVOLUTION_TYPES) else None


def _capture_named_output(
    network: nn.Module, x: torch.Tensor, name: str
) -> tuple[Any, torch.Tensor]:
    """Return the network's output, and that of its submodule or method ``name``, flattened."""
    submodules = dict(network.named_modules(remove_duplicate=False))
    embeddings = []
    if name in submodules:

        def record_output(layer: nn.Module, inputs: Any, output: Any) -> None:
            # A later layer may modify the tensor in place.
            embeddings.append(_extract_tensors(output)[0].clone())

        with submodules[name].register_forward_hook(record_output):
            output = network(x)
    elif isinstance(name, str) and callable(getattr(network, name, None)):
        output = network(x)
        embeddings.append(_extract_tensors(getattr(network, name)(x))[0])
    else:
        raise InputError(
            f"embedding is {name!r}, which the network does not have. Name one of its methods, or "
            f"a submodule: {format_list(filter(None, submodules), 30)}."
        )
    # For a single window, the network may have squeezed the batch axis.
    if not embeddings or (len(x) > 1 and len(embeddings[-1]) != len(x)):
        raise InputError(
            f"embedding is {name!r}, which does not output one row per window in the forward pass. "
            "Name another submodule, or a method that returns the embedding."
        )
    return output, embeddings[-1].reshape(len(x), -1)

"""The base class of the torch models, their training loop, and the control of random state."""

import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from tqdm import tqdm

from faultlib.core.runtime import select_device
from faultlib.core.validation import (
    InputError,
    validate_choice,
    validate_integer,
    validate_positive,
)
from faultlib.models.base import Classifier, ModelInput

# Maps a step index to the factor on the learning rate.
Schedule = Callable[[int], float]
# Adam's first moment estimates are noisy, so the learning rate ramps up over this many steps.
_WARMUP_STEP_COUNT = 20
# The global random generators are process-wide, so only one thread at a time may seed them.
_RANDOM_STATE_LOCK = threading.RLock()


@dataclass
class Objective:
    """A training objective.

    Attributes
    ----------
    compute_loss : function
        Takes the step index, draws a batch and returns its loss.
    step_count : int
    loss_parameters : list of nn.Parameter
        The loss's own trainable parameters, which are optimized with the network's.
    requires_two_classes : bool
        If true, training is skipped when there is only one class.
    """

    compute_loss: Callable[[int], torch.Tensor]
    step_count: int
    loss_parameters: list[nn.Parameter] = field(default_factory=list)
    requires_two_classes: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkClassifier(Classifier):
    """A classifier with a torch network.

    Subclasses implement `_build_network` and `_build_objective`. ``random_state`` determines every
    random draw, in the network's ``__init__`` and in training. `HBSCMCCNN` documents the
    parameters. After `fit`, ``loss_history_`` contains the loss of every step.
    """

    steps: int = 400
    batch_size: int = 32
    learning_rate: float = 1e-3
    precision: str = "auto"
    device: str = "auto"
    progress: bool = True
    random_state: int | None = 0

    def _build_network(self) -> nn.Module:
        """Return the untrained network for the parameters and the fitted input format."""
        raise NotImplementedError

    def _build_objective(
        self, X: ModelInput, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        """Return the objective, which draws its batches with ``rng``."""
        raise NotImplementedError

    def _build_optimizer(
        self, parameters: list[nn.Parameter], step_count: int
    ) -> tuple[torch.optim.Optimizer, Schedule]:
        optimizer = torch.optim.Adam(parameters, self.learning_rate, fused=True)
        return optimizer, build_cosine_schedule(step_count)

    def _finish_stage(self, X: ModelInput, targets: np.ndarray) -> None:
        """Compute the fitted attributes that depend on the trained network, such as prototypes."""

    def _fit_stages(self, X: ModelInput, targets: np.ndarray, stage_count: int) -> Iterator[float]:
        validate_integer("steps", self.steps)
        validate_integer("batch_size", self.batch_size, 4)
        validate_positive("learning_rate", self.learning_rate)
        if self.random_state is not None:
            validate_integer("random_state", self.random_state, 0)
        rng = np.random.default_rng(self.random_state)
        device = select_device(self.device)
        use_bfloat16 = should_use_bfloat16(self.precision, device)
        # The objective and each step use an adjacent seed, so that their random draws differ.
        self.network_seed_ = int(rng.integers(2**62))
        self.network_: Any = self._initialize_network().to(device)
        with seed_global_generators(self.network_seed_ - 1, device):
            objective = self._build_objective(X, targets, rng)
        # With one class there is nothing to separate, and a contrastive loss would collapse.
        if objective.requires_two_classes and len(self.classes_) == 1:
            objective.step_count = 0
        step_count = objective.step_count
        parameters = [*self.network_.parameters(), *objective.loss_parameters]
        optimizer, schedule = self._build_optimizer(parameters, step_count)
        stage_ends = {
            math.ceil(step_count * stage / stage_count) for stage in range(1, stage_count)
        }
        self.loss_history_: list[float] = []

        losses = run_optimizer(
            self.network_,
            objective,
            optimizer,
            schedule,
            seed=self.network_seed_ + 1,
            use_bfloat16=use_bfloat16,
            progress_title=type(self).__name__ if self.progress else None,
        )
        for completed_steps, loss in enumerate(losses, start=1):
            self.loss_history_.append(loss)
            if completed_steps in stage_ends and completed_steps < step_count:
                self._finish_stage(X, targets)
                yield completed_steps / step_count
        self.network_.eval()
        self._finish_stage(X, targets)
        yield 1.0

    def _initialize_network(self) -> nn.Module:
        """Return the network with its initial weights, on the CPU."""
        with seed_global_generators(self.network_seed_, select_device(self.device)):
            network = self._build_network().cpu()
        self._initialize_weights(network)
        return network

    def _initialize_weights(self, network: nn.Module) -> None:
        """Apply He normal initialization to the convolutional and linear layers."""
        generator = torch.Generator().manual_seed(self.network_seed_)
        for layer in network.modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear", generator=generator)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def _to_tensor(self, array: Any) -> torch.Tensor:
        """Convert ``array`` to a tensor on the network's device."""
        return torch.as_tensor(array, device=next(self.network_.parameters()).device)

    def _run_inference(
        self, function: Callable[[torch.Tensor], torch.Tensor], x: Any
    ) -> np.ndarray:
        """Return ``function(x)``, with the network in evaluation mode and gradients disabled."""
        device = select_device(self.device)
        self.network_.eval().to(device)
        with (
            torch.no_grad(),
            seed_global_generators(self.network_seed_, device),
            _use_deterministic_cudnn(),
        ):
            return function(self._to_tensor(x)).cpu().numpy()

    def _export_network(self) -> dict[str, np.ndarray]:
        """Return the network's parameters and buffers by name, including non-persistent buffers."""
        arrays = {}
        state = dict(self.network_.named_buffers()) | self.network_.state_dict()
        for name, value in state.items():
            if not isinstance(value, torch.Tensor):
                raise InputError(
                    f"The network's {name} has type {type(value).__name__}, but only tensors can "
                    "be saved. Store it in a buffer."
                )
            # numpy has no bfloat16.
            tensor = value.float() if value.dtype == torch.bfloat16 else value
            arrays[name] = tensor.numpy(force=True)
        return arrays

    def _restore_network(self, arrays: dict[str, np.ndarray]) -> None:
        """Rebuild ``network_`` from the result of `_export_network`."""
        # Format 1 stores no seed. Its networks have no random state outside their weights.
        self.network_seed_ = getattr(self, "network_seed_", 0)
        self.network_ = self._initialize_network()
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        non_persistent_names = tensors.keys() - self.network_.state_dict().keys()
        for name in non_persistent_names:
            module_name, _, buffer_name = name.rpartition(".")
            self.network_.get_buffer(name)  # raises AttributeError if there is no such buffer
            setattr(self.network_.get_submodule(module_name), buffer_name, tensors.pop(name))
        self.network_.load_state_dict(tensors)
        self.network_.eval()


# The training loop


def run_optimizer(
    network: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    *,
    seed: int,
    use_bfloat16: bool,
    progress_title: str | None,
) -> Iterator[float]:
    """Minimize ``objective``, and yield the loss of each step.

    Step ``i`` runs with the global generators seeded by ``seed + i``. ``use_bfloat16`` computes
    the loss under bfloat16 autocast. A progress bar is shown unless ``progress_title`` is None.
    """
    device = next(network.parameters()).device
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    with tqdm(
        range(objective.step_count),
        progress_title,
        file=sys.stdout,
        delay=3,
        mininterval=1,
        disable=not progress_title,
    ) as steps:
        for step in steps:
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * schedule(step)
            network.train()
            with (
                torch.enable_grad(),
                seed_global_generators(seed + step, device),
                _use_deterministic_cudnn(),
            ):
                with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                    loss = objective.compute_loss(step)
                loss.backward()
                optimizer.step()
            optimizer.zero_grad()
            loss_value = loss.item()
            if not math.isfinite(loss_value):
                raise InputError(
                    f"The loss became {loss_value} at step {step + 1}. Use a learning_rate below "
                    f"{max(peak_rates):g}."
                )
            yield loss_value


def build_cosine_schedule(step_count: int, warmup_step_count: int = _WARMUP_STEP_COUNT) -> Schedule:
    """Return the product of a linear warm-up and a cosine decay to 0 over ``step_count`` steps."""
    warmup_step_count = min(warmup_step_count, step_count)

    def compute_factor(step: int) -> float:
        warmup = min((step + 1) / warmup_step_count, 1)
        return warmup * (1 + math.cos(math.pi * step / step_count)) / 2

    return compute_factor


def iter_balanced_batches(
    targets: np.ndarray, batch_size: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of indices of labeled windows indefinitely, with equal class frequencies.

    A batch has at most ``batch_size // 2`` classes, so that it always contains same-class pairs.
    """
    indices_by_class = [np.flatnonzero(targets == target) for target in range(targets.max() + 1)]
    while True:
        classes = rng.permutation(len(indices_by_class))[: batch_size // 2]
        pools = [indices_by_class[target] for target in np.resize(classes, batch_size)]
        yield np.array([pool[rng.integers(len(pool))] for pool in pools])


def should_use_bfloat16(precision: str, device: torch.device) -> bool:
    """Return whether to train in bfloat16. "auto" requires native support on ``device``."""
    validate_choice("precision", precision, ("auto", "float32", "bfloat16"))
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    # Older torch versions have no get_capabilities.
    if device.type == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


# Process-wide state that affects results. Each context manager restores the previous state.


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global random generators of torch, numpy and Python within the block.

    torch layers take no generator argument: initial weights and dropout masks use the global one.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with _RANDOM_STATE_LOCK, torch.random.fork_rng(accelerators, device_type=device.type):
        numpy_state = np.random.get_state()  # noqa: NPY002
        python_state = random.getstate()
        try:
            # torch.manual_seed would also seed devices whose states are not restored.
            torch.default_generator.manual_seed(seed)
            for accelerator in accelerators:
                state = torch.Generator(accelerator).manual_seed(seed).get_state()
                torch.get_device_module(accelerator).set_rng_state(state, accelerator)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


def get_global_random_state() -> tuple[object, ...]:
    """Return the global generators' states. A change shows that code drew unseeded numbers."""
    with _RANDOM_STATE_LOCK:
        _, numpy_key, *numpy_position = np.random.get_state()  # noqa: NPY002
        torch_state = torch.get_rng_state().numpy().tobytes()
        return np.asarray(numpy_key).tobytes(), numpy_position, random.getstate(), torch_state


@contextmanager
def _use_deterministic_cudnn() -> Iterator[None]:
    """Restrict cuDNN to deterministic algorithms, and to float32 instead of TF32.

    ``cudnn.flags`` does the same, but raises an error if the user has set ``fp32_precision``.
    """
    cudnn = torch.backends.cudnn
    previous_flags = {"deterministic": cudnn.deterministic, "benchmark": cudnn.benchmark}
    with suppress(RuntimeError):  # the user has set fp32_precision, which takes precedence
        previous_flags["allow_tf32"] = cudnn.allow_tf32
        cudnn.allow_tf32 = False
    cudnn.deterministic = True
    cudnn.benchmark = False
    try:
        yield
    finally:
        for name, value in previous_flags.items():
            setattr(cudnn, name, value)


@contextmanager
def use_float32_matmul() -> Iterator[None]:
    """Multiply matrices in full float32, overriding ``torch.set_float32_matmul_precision``."""
    previous_precision = "highest"
    with suppress(RuntimeError):  # the user has set fp32_precision, which takes precedence
        previous_precision = torch.get_float32_matmul_precision()
    if previous_precision == "highest":
        yield
        return
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread, because rounding in sums depends on the thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(thread_count)

"""The two papers' experiments as grids."""

from collections.abc import Iterable
from functools import cached_property, partial
from os import PathLike
from typing import Any

from faultlib.core.dataset import Dataset
from faultlib.core.validation import validate_keywords
from faultlib.datasets.load import load, resolve_built_in_name
from faultlib.experiments import protocols
from faultlib.experiments.grid import Grid
from faultlib.models.baselines import AutoencoderClassifier, DeepClustering, SoftmaxCNN
from faultlib.models.hbsc import HBSCMCCNN
from faultlib.models.linear import SpectrumClassifier
from faultlib.models.wsccnn import WSCCNN
from faultlib.relabel.relabeling import Relabeled

_NETWORKS = (HBSCMCCNN, WSCCNN, SoftmaxCNN, DeepClustering, AutoencoderClassifier)
_BASELINE_NAME = "Spectrum baseline"
# The window lengths that the two papers use.
_HBSC_WINDOW_SAMPLES = 1024
_WSC_WINDOW_SECONDS = 0.5
_DEFAULT_SNR_DB = (0, -4, -10)
_DEFAULT_WINDOW_COUNTS = (5, 10, 20, 50)


class Papers:
    """Both papers' experiments on one data source, each as a `Grid`.

    Parameters
    ----------
    data : str or path
        ``"flywheel"`` or ``"planetary"`` runs each paper on its own simulated rig. ``"cwru"`` runs
        each experiment on a suitable subset of CWRU. Any other data set is used for all of them.
    folder, seeds
        As for `Grid`.
    **settings
        Parameters passed to every network, such as ``steps`` or ``device``.

    Examples
    --------
    >>> Papers("planetary", folder="cells", seeds=1).few_samples([5])
    <Grid: 5 cells, 5 still to compute>
    """

    def __init__(
        self,
        data: str | PathLike[str],
        *,
        folder: str | PathLike[str],
        seeds: int | Iterable[int] = 10,
        **settings: Any,
    ) -> None:
        names = {name for network in _NETWORKS for name in network._get_param_names()}
        validate_keywords(settings, {"data", "folder", "seeds", *names})
        seeds = list(seeds) if isinstance(seeds, Iterable) else seeds
        self._create_grid = partial(Grid, folder=folder, seeds=seeds)
        self._source = data
        self._settings = settings
        name = resolve_built_in_name(data)
        self._is_simulated = name in ("flywheel", "planetary")
        self._is_cwru = name == "cwru"

    @cached_property
    def data(self) -> Dataset:
        """All the recordings, which `leakage` uses."""
        source = "builtin:flywheel" if self._is_simulated else self._source
        return protocols.select_comparable(load(source, skip_unreadable=True))

    @cached_property
    def hierarchy_data(self) -> Dataset:
        """The recordings of `table7`."""
        return protocols.load_six_class() if self._is_cwru else self.data

    @cached_property
    def weak_data(self) -> Dataset:
        """The recordings of `weak_faults`."""
        if self._is_simulated:
            return load("builtin:planetary")
        return protocols.load_weak_fault() if self._is_cwru else self.data

    @cached_property
    def few_sample_data(self) -> Dataset:
        """The recordings of `few_samples`, which need several bearings of each fault."""
        return protocols.load_drive_end() if self._is_cwru else self.weak_data

    def table7(
        self, names: Iterable[str] | None = None, *, length: int = _HBSC_WINDOW_SAMPLES
    ) -> Grid:
        """Compare HB-SC-MCCNN with other models on Table 6's data sets ``names`` (default: all).

        Each Siamese model relabels in two ways that share the initial fit. Under its own name it
        clusters its embedding, as in the paper. With ", by spectrum", windows are clustered by
        their spectra and fault frequencies, so the discovered types are not due to the network.
        Windows have ``length`` samples.
        """
        data = self.hierarchy_data
        names = protocols.table6(data).index if names is None else protocols.ensure_list(names)
        task = partial(protocols.table6_task, data, length=data.window_length(length))
        siamese = {
            "HB-SC-MCCNN": self._create_network(HBSCMCCNN),
            "HB-SC-CNN": self._create_network(HBSCMCCNN, channels=[0]),
        }
        models: dict[str, Any] = {}
        for name, model in siamese.items():
            models[name] = Relabeled(model, similarity="embedding")
            models[f"{name}, by spectrum"] = Relabeled(model, similarity="spectrum")
        models["Softmax CNN"] = self._create_network(SoftmaxCNN)
        models["Deep clustering"] = self._create_network(DeepClustering)
        models[_BASELINE_NAME] = SpectrumClassifier()
        return self._create_grid({name: partial(task, name) for name in names}, models)

    def leakage(self) -> Grid:
        """Compare the papers' random split with splits by time and by bearing, for two models."""
        length = self.data.window_length(_HBSC_WINDOW_SAMPLES)
        task = partial(protocols.supervised_task, self.data, length=length, n_test=200)
        tasks = {by: partial(task, by=by) for by in ("random", "time", "bearing")}
        models = {
            "HB-SC-MCCNN": self._create_network(HBSCMCCNN),
            _BASELINE_NAME: SpectrumClassifier(),
        }
        return self._create_grid(tasks, models)

    def weak_task(self, snr_db: float | None = None, *, random_state: int = 0) -> protocols.Task:
        """Draw 400 training and 70 test windows of 0.5 s per class, with noise at ``snr_db``."""
        length = self.weak_data.window_length(seconds=_WSC_WINDOW_SECONDS)
        return protocols.supervised_task(
            self.weak_data, length=length, snr_db=snr_db, random_state=random_state
        )

    def noise_levels(self, snr_db: Iterable[float | None] | None = None) -> list[float | None]:
        """Return ``snr_db`` as a list. The default is 0, -4 and -10 dB.

        Simulated data already contain noise, so their default is ``[None]``.
        """
        if snr_db is None:
            return [None] if self.weak_data.simulated else list(_DEFAULT_SNR_DB)
        return protocols.ensure_list(snr_db)

    def weak_faults(self, snr_db: Iterable[float | None] | None = None) -> Grid:
        """Compare WSC-CNN with other models at each of the `noise_levels`."""
        tasks = {
            "no added noise" if snr is None else f"{snr:g} dB": partial(self.weak_task, snr)
            for snr in self.noise_levels(snr_db)
        }
        models = {
            "WSC-CNN": self._create_network(WSCCNN),
            "WSC, no patches": self._create_network(WSCCNN, patch_size=None),
            "1-D CNN": self._create_network(SoftmaxCNN),
            "Autoencoder, raw": self._create_network(AutoencoderClassifier),
            # Three of the seven statistics measure amplitude, so this model must keep it.
            "Autoencoder, statistics (sees amplitude)": self._create_network(
                AutoencoderClassifier, features="statistics", keep_amplitude=True
            ),
            _BASELINE_NAME: SpectrumClassifier(),
        }
        return self._create_grid(tasks, models)

    @cached_property
    def patch_pairs(self) -> dict[str, tuple[str, str]]:
        """For each cyclic axis of `few_samples`, its models' names with and without patches."""
        has_speeds = all(rec.rpm for rec in self.few_sample_data)
        axes = ("Hz", "orders") if has_speeds else ("Hz",)
        return {axis: (f"Patches ({axis})", f"No patches ({axis})") for axis in axes}

    def few_samples(self, counts: Iterable[int] | None = None) -> Grid:
        """Test the claim that WSC-CNN's patches compensate for few samples, on held-out bearings.

        The network is trained with and without patches on each of ``counts`` half-second windows
        per class (default: 5, 10, 20 and 50). The cyclic axis is in Hz and, if every recording has
        a speed, also in orders. For one seed, all models and counts share the test windows.
        """
        data = self.few_sample_data
        counts = _DEFAULT_WINDOW_COUNTS if counts is None else protocols.ensure_list(counts)
        length = data.window_length(seconds=_WSC_WINDOW_SECONDS)
        task = partial(protocols.supervised_task, data, length=length)
        tasks = {f"{count} a class": partial(task, n_train=count) for count in counts}
        models: dict[str, Any] = {}
        for axis, (with_patches, without_patches) in self.patch_pairs.items():
            orders = axis == "orders"
            models[with_patches] = self._create_network(WSCCNN, orders=orders)
            models[without_patches] = self._create_network(WSCCNN, orders=orders, patch_size=None)
        models[_BASELINE_NAME] = SpectrumClassifier()
        return self._create_grid(tasks, models)

    def _create_network(self, network_class: Any, **parameters: Any) -> Any:
        """Construct a network with ``parameters`` and the settings, all of which it must accept."""
        validate_keywords(self._settings, network_class._get_param_names())
        return network_class(**parameters, **self._settings)

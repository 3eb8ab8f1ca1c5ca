"""`TorchClassifier`: training, saving and validation of a user's network and loss."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

import faultlib as fl
from tests.models.helpers import (
    NOISE,
    NOISE_LABELS,
    SMALL_IMAGE,
    MixedLayerNetwork,
    build_mlp,
    build_small_cnn,
    compute_semi_supervised_loss,
    get_random_states,
    simulate_dataset,
)


class SpectralNetwork(nn.Module):
    """Has complex and tied weights, a convolutional head, and a second output."""

    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(17, dtype=torch.cfloat))
        self.mix = self.tied_mix = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1))
        self.expand = nn.Conv1d(n_channels, 5, 3)
        self.head = nn.Conv1d(5, n_classes, 1)

    def encode(self, x):
        return self.expand(self.tied_mix(self.mix((torch.fft.rfft(x) * self.filter).abs())))

    def forward(self, x):
        return self.head(self.encode(x)).mean(dim=2), x


class InPlaceNetwork(nn.Module):
    """Modifies its input in place, uses view and squeeze, and returns features before logits."""

    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 5), nn.Linear(5, n_classes)

    def forward(self, x):
        features = self.hidden(x.mul_(2).view(len(x), -1)).squeeze()
        return {"features": features, "logits": self.head(input=features)}


def fit_on_noise(build, **parameters):
    return fl.TorchClassifier(build, **parameters).fit(NOISE, NOISE_LABELS)


@pytest.fixture(scope="module")
def train_test():
    return fl.split(simulate_dataset(0, 1, rpm=1800).windows(768))


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (build_small_cnn, {}),
        (build_small_cnn, {"loss": "contrastive"}),
        (lambda n, _: build_small_cnn(n, 7), {"loss": "contrastive", "output": "embedding"}),
        (build_small_cnn, {"loss": nn.CrossEntropyLoss(torch.ones(4), label_smoothing=0.1)}),
        (build_small_cnn, {"loss": compute_semi_supervised_loss, "optimizer": torch.optim.AdamW}),
        (build_mlp, {"input": "wsc", **SMALL_IMAGE}),
        (build_mlp, {"input": "orders", **SMALL_IMAGE}),
    ],
    ids=["default", "contrastive", "embedding", "torch loss", "custom loss", "wsc", "orders"],
)
def test_fit_converges_and_round_trips_through_a_file(build, parameters, train_test, tmp_path):
    train, test = train_test
    model = fl.TorchClassifier(build, steps=80, learning_rate=0.02, **parameters)
    model.fit(train, fl.hide_labels(train, keep=0.8))
    assert fl.score(model, test).balanced_accuracy > 0.9
    model.save(tmp_path / "model")
    loaded = fl.load_model(tmp_path / "model", build=build)
    np.testing.assert_array_equal(loaded.predict_proba(test), model.predict_proba(test))
    np.testing.assert_array_equal(loaded.transform(test), model.transform(test))


@pytest.mark.parametrize(
    "build",
    [
        MixedLayerNetwork,
        SpectralNetwork,
        InPlaceNetwork,
        lambda *sizes: build_small_cnn(*sizes).double(),
    ],
)
def test_any_module_is_reproducible_and_preserves_global_random_state(build, tmp_path):
    initial_states = get_random_states()
    model, same_seed, other_seed = (
        fit_on_noise(build, steps=3, device="cpu", random_state=seed) for seed in (0, 0, 1)
    )
    model.save(tmp_path / "model")
    loaded = fl.load_model(tmp_path / "model", build, device="cpu")
    expected = model.predict_proba(NOISE)
    np.testing.assert_array_equal(same_seed.predict_proba(NOISE), expected)
    np.testing.assert_array_equal(loaded.predict_proba(NOISE), expected)
    assert not np.allclose(other_seed.predict_proba(NOISE), expected)
    assert get_random_states() == initial_states
    np.testing.assert_allclose(model.predict_proba(NOISE[:1]), expected[:1], atol=0.02)
    np.testing.assert_allclose(model.transform(NOISE[:1]), model.transform(NOISE)[:1], atol=0.05)


@pytest.mark.parametrize("last_layer", [nn.Softmax(dim=1), nn.LogSoftmax(dim=1)])
def test_final_softmax_does_not_change_probabilities(last_layer):
    expected, actual = (
        fit_on_noise(build, steps=10, learning_rate=0.1).predict_proba(NOISE)
        for build in (build_mlp, lambda *sizes: build_mlp(*sizes).append(last_layer))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_fit_does_not_modify_a_module_created_outside_build():
    backbone = build_small_cnn(2, 5)
    initial_state = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    model = fit_on_noise(lambda _, n: nn.Sequential(backbone, nn.Linear(5, n)), steps=3)
    assert model.loss_history_ == clone(model).fit(NOISE, NOISE_LABELS).loss_history_
    torch.testing.assert_close(backbone.state_dict(), initial_state)


def test_fit_does_not_modify_an_array_created_outside_build():
    weights = np.ones((2, 64), dtype=np.float32)

    def build(n_channels, n_classes):
        layer = nn.Linear(64, n_classes)
        layer.weight = nn.Parameter(torch.from_numpy(weights))
        return nn.Sequential(nn.Flatten(), layer)

    fit_on_noise(build, steps=3)
    assert (weights == 1).all()


def test_transform_returns_the_head_input_unless_embedding_is_given():
    model = fit_on_noise(build_small_cnn, steps=2, device="cpu")
    assert not model.network_.training
    logits = model.network_[-1](torch.from_numpy(model.transform(NOISE)))
    expected = model.predict_proba(NOISE)
    np.testing.assert_allclose(logits.softmax(dim=1).detach(), expected, atol=1e-6)
    for embedding, feature_count in ((None, 5), ("expand", 5 * 15), ("encode", 5 * 15)):
        model = fit_on_noise(SpectralNetwork, embedding=embedding, steps=1)
        assert model.transform(NOISE).shape == (len(NOISE), feature_count)


def test_predict_does_not_modify_the_model():
    """Cache keys depend on a fitted model's state."""
    model = fit_on_noise(build_small_cnn, steps=2, device="cpu")
    expected = pickle.dumps(model)
    model.predict(NOISE)
    assert pickle.dumps(model) == expected


def test_loss_with_batch_receives_the_unlabeled_windows_even_for_one_class():
    received_indices = {"inputs": set(), "unlabeled": set()}
    # The offset of each window's single impulse equals the window's index.
    impulses = np.eye(32)[:8, None]

    def compute_loss(logits, targets, batch):
        for name, indices in received_indices.items():
            indices.update(getattr(batch, name).argmax(dim=2).flatten().tolist())
        return batch.embed(batch.unlabeled).square().mean()

    model = fl.TorchClassifier(build_mlp, loss=compute_loss, steps=3)
    model.fit(impulses, ["normal"] * 3 + [None] * 5)
    assert received_indices == {"inputs": {0, 1, 2}, "unlabeled": {3, 4, 5, 6, 7}}
    assert model.uses_unlabeled
    assert not fl.TorchClassifier(build_mlp).uses_unlabeled


def test_default_q_scales_with_the_embedding():
    def fit_q(gain):
        def build(n_channels, n_classes):
            layer = nn.Linear(64, 8, bias=False)
            layer.weight.data *= gain
            return nn.Sequential(nn.Flatten(), layer)

        return fit_on_noise(build, loss="contrastive", output="embedding", steps=1).q_

    assert fit_q(100) == pytest.approx(100 * fit_q(1), rel=1e-3)


def test_loss_parameters_are_trained_on_a_copy():
    class OffsetLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.ones(()))

        def forward(self, logits, targets):
            return self.offset**2 + 0 * logits.sum()

    model = fit_on_noise(build_mlp, loss=OffsetLoss(), steps=30, learning_rate=0.1)
    assert model.loss_history_[-1] < 0.5 * model.loss_history_[0]
    assert model.loss.offset.item() == 1


def test_batch_norm_statistics_match_the_data_after_a_short_fit():
    X = np.random.default_rng(0).standard_normal((32, 1, 256))
    model = fl.TorchClassifier(build_small_cnn, steps=3, learning_rate=1e-9, device="cpu")
    model.fit(X, ["a", "b"] * 16)
    convolution, batch_norm = model.network_[:2]
    variance = convolution(torch.tensor(X, dtype=torch.float32)).var(dim=(0, 2)).detach()
    np.testing.assert_allclose(batch_norm.running_var, variance, rtol=0.2)


@pytest.mark.parametrize(
    ("parameters", "pattern"),
    [
        ({"build": build_small_cnn(2, 2)}, "build.*Sequential"),
        ({"build": lambda: None}, r"build\(2, 2\).*TypeError"),
        ({"build": lambda *_: "network"}, r"build.*\bstr\b"),
        ({"build": lambda *_: nn.Flatten()}, "nn.ModuleList"),
        ({"build": lambda _, n: nn.Linear(99, n)}, r"\(2, 2, 32\)"),
        ({"build": lambda n, _: build_small_cnn(n, 10)}, r"\(2, 10\).*output='embedding'"),
        ({"input": "image"}, "input.*'image'"),
        ({"input": "orders", "fs": 1000}, "rpm="),
        ({"output": "embedding"}, "output.*'embedding'"),
        ({"loss": "hinge"}, "loss.*'hinge'"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"loss.*\(32,\)"),
        ({"loss": lambda network, batch: 0}, r"loss.*\(network, batch\)"),
        ({"embedding": "trunk"}, "embedding.*'trunk'.*'0', '1', '2'"),
        ({"optimizer": "sgd"}, "optimizer.*'sgd'"),
    ],
)
def test_fit_rejects_invalid_parameters(parameters, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        fit_on_noise(**{"build": build_small_cnn, "steps": 1} | parameters)


def test_frozen_trunk_of_builtin_model_keeps_its_weights():
    trunk = fl.HBSCMCCNN(steps=2).fit(NOISE, NOISE_LABELS).network_.trunk.requires_grad_(False)

    class FrozenTrunkNetwork(nn.Module):
        def __init__(self, n_channels, n_classes):
            super().__init__()
            self.trunk, self.head = trunk, nn.LazyLinear(n_classes)

        def forward(self, x):
            return self.head(self.trunk(x)[-1])

    fitted = fit_on_noise(FrozenTrunkNetwork, steps=2).network_.trunk
    assert all(map(torch.equal, fitted.parameters(), trunk.parameters()))


def test_predict_accepts_another_length_only_if_the_network_does():
    longer = np.tile(NOISE, 2)
    assert len(fit_on_noise(build_small_cnn, steps=1).predict(longer)) == len(NOISE)
    with pytest.raises(fl.InputError, match=r"data.windows\(32\)"):
        fit_on_noise(build_mlp, steps=1).predict(longer)


@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (None, "build=.*'build_small_cnn'"),
        (build_small_cnn(2, 2), "build.*Sequential"),
        (build_mlp, "build.*layers"),
        (partial(build_small_cnn, width=8), "build.*layers"),
        (partial(build_small_cnn, activation=nn.LeakyReLU), "build.*output"),
    ],
)
def test_load_model_rejects_a_different_build(build, pattern, tmp_path):
    fit_on_noise(build_small_cnn, steps=2).save(tmp_path / "model")
    with pytest.raises(fl.InputError, match=pattern):
        fl.load_model(tmp_path / "model", build=build)


def test_model_saved_with_reduced_matmul_precision_loads_at_full_precision(tmp_path):
    class RoundingLinear(nn.Linear):
        """Simulates the rounding error of TF32 on a GPU."""

        def forward(self, x):
            logits = super().forward(x[:, 0])
            is_full_precision = torch.get_float32_matmul_precision() == "highest"
            return logits if is_full_precision else 1.01 * logits

    model = fit_on_noise(lambda _, n: RoundingLinear(32, n), steps=1)
    torch.set_float32_matmul_precision("high")
    try:
        model.save(tmp_path / "model")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    loaded = fl.load_model(tmp_path / "model", model.build)
    np.testing.assert_array_equal(loaded.predict_proba(NOISE), model.predict_proba(NOISE))


def test_saved_file_contains_no_code_and_a_refit_requires_the_loss(tmp_path):
    model = fit_on_noise(build_small_cnn, loss=compute_semi_supervised_loss, steps=2)
    model.save(tmp_path / "model")
    assert b"cross_entropy" not in (tmp_path / "model").read_bytes()
    loaded = fl.load_model(tmp_path / "model", build_small_cnn)
    with pytest.raises(fl.InputError, match=r"set_params\(loss=\.\.\.\)"):
        clone(loaded).fit(NOISE, NOISE_LABELS)
    refitted = clone(loaded).set_params(loss=compute_semi_supervised_loss).fit(NOISE, NOISE_LABELS)
    assert refitted.loss_history_ == loaded.loss_history_


def test_save_rejects_a_network_with_unregistered_training_state(tmp_path):
    class StatefulLinear(nn.Linear):
        gain = 1

        def forward(self, x):
            self.gain += self.training
            return self.gain * super().forward(x[:, 0])

    model = fit_on_noise(lambda _, n: StatefulLinear(32, n), steps=2)
    with pytest.raises(fl.InputError, match="register_buffer"):
        model.save(tmp_path / "model")
    assert len(fl.fit_cached(model, NOISE, NOISE_LABELS, tmp_path).loss_history_) == 2
    assert list(tmp_path.iterdir()) == []


def test_fit_cached_reuses_a_fit_until_build_changes(tmp_path):
    def fit_with_cache(build):
        model = fl.TorchClassifier(build, loss=compute_semi_supervised_loss, steps=2)
        return fl.fit_cached(model, NOISE, NOISE_LABELS, tmp_path)

    fitted = fit_with_cache(build_small_cnn)
    (path,) = tmp_path.iterdir()
    inode = path.stat().st_ino
    cached = fit_with_cache(build_small_cnn)
    assert (path.stat().st_ino, cached.loss) == (inode, compute_semi_supervised_loss)
    np.testing.assert_array_equal(cached.predict_proba(NOISE), fitted.predict_proba(NOISE))
    fit_with_cache(partial(build_small_cnn, activation=nn.Tanh))
    assert len(list(tmp_path.iterdir())) == 2


def test_grid_recomputes_a_cell_only_if_the_network_code_changes(tmp_path):
    def build_task(random_state):
        train, test = fl.split(simulate_dataset(0, 1).windows(256, hop=4000))
        return fl.protocols.Task.of(train, train.labels, test)

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json")}

    width = 4

    class Network(nn.Sequential):
        def __init__(self, n_channels, n_classes):
            super().__init__(nn.Flatten(), nn.LazyLinear(width), nn.Linear(width, n_classes))

    models = {"network": fl.TorchClassifier(Network, steps=2)}
    grid = fl.Grid({"task": build_task}, models, folder=tmp_path, seeds=1)
    assert "0x" not in grid.run(n_jobs=2)["settings"][0]
    modification_times = get_modification_times()
    grid.run(n_jobs=1)
    assert get_modification_times() == modification_times
    width = 5
    grid.run(n_jobs=1)
    assert get_modification_times() != modification_times


def test_model_works_with_tsne_and_survey(train_test):
    train, test = train_test
    model = fl.TorchClassifier(build_small_cnn, steps=80, learning_rate=0.02)
    model.fit(train, train.labels)
    points = fl.tsne(model, test.sample(5))
    assert (points["predicted"] == points["label"]).mean() > 0.8
    table = fl.survey(simulate_dataset(2), model=model).table
    assert table["model_verdict"].tolist() == table["given_label"].tolist()


def test_to_torch_returns_a_dataset_for_a_data_loader(train_test):
    train, test = train_test
    subset = test[test.labels != "damage/inner"].with_noise(0)
    dataset = subset.to_torch()
    samples, targets = next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(subset))))
    np.testing.assert_array_equal(samples, subset.data)
    assert dataset.classes == train.to_torch().classes
    assert [dataset.classes[target] for target in targets] == subset.labels.tolist()
    partly_labeled = train[:3].to_torch(["b", None, "a"], classes=["b", "a"])
    assert [target for _, target in partly_labeled] == [0, -1, 1]
    with pytest.raises(fl.InputError, match=r"classes.*'normal'"):
        train.to_torch(classes=["normal"])

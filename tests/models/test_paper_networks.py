"""HB-SC-MCCNN and WSC-CNN against their papers' equations and tables."""

import numpy as np
import pytest
import torch

import faultlib as fl
from faultlib.models.hbsc import compute_all_pairs_loss, compute_contrastive_loss
from tests.models.helpers import simulate_dataset


@pytest.fixture(scope="module")
def train():
    return simulate_dataset(0).windows(768)


def fit_hbsc_network(train, **parameters):
    """Return the network after one training step."""
    model = fl.HBSCMCCNN(steps=1, device="cpu", **parameters)
    return model.fit(train[::4], train.labels[::4]).network_


def test_contrastive_loss_attracts_same_class_and_repels_different_class():
    distance, same = torch.tensor([3.0, 4.0], requires_grad=True), torch.tensor([True, False])
    loss = compute_contrastive_loss(distance, same, q=10)
    assert loss.item() == pytest.approx(2 / 10 * 9 + 20 * np.exp(-2.77 * 4 / 10))
    loss.backward()
    assert distance.grad[0] > 0 > distance.grad[1]


def test_all_pairs_loss_uses_l1_distance():
    embedding, targets = torch.tensor([[0.0, 0], [1, 2], [4, 4]]), torch.tensor([0, 0, 1])
    expected = 0.2 * 9 + 10 * (np.exp(-0.277 * 8) + np.exp(-0.277 * 5))
    assert compute_all_pairs_loss(embedding, targets, q=10).item() == pytest.approx(expected)


def test_hbsc_network_has_the_shapes_of_table_2(train):
    network = fit_hbsc_network(train)
    kernels = [tuple(layer.weight.shape) for layer in network.trunk.convolutions]
    assert kernels == [(32, 2, 1, 11), (64, 32, 1, 11), (128, 64, 1, 11), (256, 128, 1, 11)]
    assert [branch.in_features for branch in network.branches] == [64, 128, 256]
    assert network(torch.zeros(5, 2, 1024)).shape == (5, 3, 128)


def test_hbsc_dropout_masks_are_unbiased_and_independent(train):
    dropout = fit_hbsc_network(train).trunk.dropout.train()
    x = torch.ones(2, 4, 1, 32).contiguous(memory_format=torch.channels_last)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        masks = torch.stack([dropout(x) for _ in range(1000)]).flatten(1)
    assert set(masks.unique().tolist()) == {0, 2}
    assert masks.mean().item() == pytest.approx(1, abs=0.01)
    assert len(masks.unique(dim=0)) == len(masks)
    assert (masks.T.corrcoef() - torch.eye(x.numel())).abs().max() < 0.2


def test_hbsc_ablation_parameters_change_the_network(train):
    assert len(fit_hbsc_network(train, hierarchy=False).branches) == 1
    heads = fit_hbsc_network(train, loss="cross-entropy").heads
    assert [head.out_features for head in heads] == [2, 3, 4]
    assert fit_hbsc_network(train, channels=["b"]).trunk.convolutions[0].in_channels == 1
    network, x = fit_hbsc_network(train, dropout=0).train(), torch.ones(1, 2, 64)
    assert torch.equal(network(x), network(x))


def test_hbsc_accepts_more_levels_than_blocks():
    x = np.random.default_rng(0).standard_normal((6, 1, 40))
    labels = ["normal", "a", "a/b", "a/b/c/d/e", "a/b/c/d/f", "g/b"]
    model = fl.HBSCMCCNN(steps=2).fit(x, labels)
    assert model.prototypes_.shape == (6, 6, 128)
    # Level 1 is normal or fault, so level 4 has three path components.
    expected = ["/".join(label.split("/")[:3]) for label in model.predict(x)]
    assert model.predict(x, level=4).tolist() == expected


def test_wsccnn_network_has_the_shapes_of_table_1(train):
    model = fl.WSCCNN(steps=1, channels=["a"], device="cpu").fit(train[::16], train.labels[::16])
    x, shapes = torch.zeros(1, 1, 100, 100), []
    for layer in model.network_.features:
        x = layer(x)
        shapes.append(tuple(x.shape[1:]))
    assert shapes[::3] == [(20, 98, 98), (20, 48, 48), (11_520,)]
    assert shapes[-1] == (120,)


def test_wsccnn_paper_schedule_trains_on_every_patch_per_epoch(train):
    assert (fl.WSCCNN.paper().passes, fl.WSCCNN.paper().optimizer) == (49, "sgd")
    train, patches_per_window = train[::16], 6
    model = fl.WSCCNN.paper(passes=2, batch_size=len(train)).fit(train, train.labels)
    assert len(model.loss_history_) == 2 * patches_per_window

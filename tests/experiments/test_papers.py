import pytest

import faultlib as fl


@pytest.fixture
def grid_arguments(monkeypatch):
    """The ``tasks`` and ``models`` of the latest `fl.Grid`."""
    arguments = {}

    def record_arguments(self, tasks, models, **options):
        arguments.update(tasks=tasks, models=models)

    monkeypatch.setattr(fl.Grid, "__init__", record_arguments)
    return arguments


def test_table7_relabels_each_siamese_model_by_both_similarities(tmp_path, grid_arguments):
    fl.Papers("flywheel", folder=tmp_path, seeds=1).table7("D24")
    models = grid_arguments["models"]
    assert (list(grid_arguments["tasks"]), len(models)) == (["D24"], 7)
    for name in ("HB-SC-MCCNN", "HB-SC-CNN"):
        first, second = models[name], models[f"{name}, by spectrum"]
        assert first.similarity == "embedding"
        assert first.get_params() | {"similarity": "spectrum"} == second.get_params()


def test_few_samples_varies_only_patches_and_holds_out_bearings(tmp_path, grid_arguments):
    papers = fl.Papers("planetary", folder=tmp_path, seeds=1)
    papers.few_samples([5, 10])
    tasks = [build_task(random_state=0) for build_task in grid_arguments["tasks"].values()]
    assert [len(task.train) for task in tasks] == [4 * 5, 4 * 10]
    assert tasks[0].test.digest == tasks[1].test.digest
    assert set(tasks[0].test.split.values()) == {"bearing"}
    assert list(papers.patch_pairs) == ["Hz", "orders"]
    for axis, names in papers.patch_pairs.items():
        first, second = (grid_arguments["models"][name] for name in names)
        assert first.patch_size and first.orders == (axis == "orders")
        assert first.get_params() | {"patch_size": None} == second.get_params()

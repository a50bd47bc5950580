"""Which incidents are kept, and that equal weights are kept once."""

import shutil

import pytest
import torch
from torch import nn

from tests.guard.loops import data, mlp


def wide():
    """Two frozen layers with tied weights, of 256 kB."""
    net = mlp(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 8))
    net[3].weight = net[2].weight.requires_grad_(False)
    return net


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("weights_*.pt"))


def test_a_frozen_base_is_stored_once_and_lent_to_later_incidents(train, tmp_path):
    run = train(wide(), data(6, bad=[1, 3, 4]))
    first, second, third = (incident.path for incident in run.incidents)
    assert 256_000 < size(first) < 300_000 and 16_000 < size(second) < 30_000 and size(third) < 10_000
    with torch.no_grad():
        for parameter in run.model["net"].parameters() if run.step else run.model.parameters():
            parameter.fill_(torch.nan)  # so that only the stored ones will do
    assert run.replay(2).samples == [2]
    shutil.move(first, tmp_path / "elsewhere")
    with pytest.raises(ValueError, match=f"shares its weights with the incident {first.name}"):
        run.replay(2)


def test_frozen_weights_that_do_not_fit_come_from_the_module(train, caplog):
    run = train(wide(), data(bad=[1]), guard={"max_bytes": 100_000})
    report = run.replay()
    assert size(run.incidents[0].path) < 30_000 and "The frozen weights were left out" in caplog.text
    assert report.samples == [2] and "holds no frozen weights, so the module's own were used" in str(report)


def test_a_second_attempt_keeps_only_what_differs_from_the_first(train, tmp_path, caplog):
    first, again = (train(mlp(), data(bad=[1])).incidents[0].path for _ in range(2))
    assert first == again and caplog.text.count("An earlier attempt had the same one") == 1
    other_data = train(mlp(), data(bad=[1], rows=[4]))
    other_weights = train(mlp(nn.ReLU()), data(bad=[1]))
    assert len({first, other_data.incidents[0].path, other_weights.incidents[0].path}) == 3
    assert len(list((tmp_path / "incidents").iterdir())) == 3 and other_data.replay().samples == [4]


def test_a_damaged_incident_is_neither_a_twin_nor_a_lender(train):
    first = train(wide(), data(bad=[1])).incidents[0].path
    (first / "incident.pt").write_bytes(b"cut off")
    run = train(wide(), data(bad=[1]))
    assert run.incidents[0].path != first and size(run.incidents[0].path) > 256_000


@pytest.mark.parametrize(("places", "kept"), [(1, [False, False, True]), (2, [True, False, True])])
def test_spikes_leave_room_for_a_nan(train, places, kept):
    batches = data(10, bad=[9])
    batches[6][1][0] = batches[7][1][0] = 1e4
    run = train(mlp(), batches, guard={"max_incidents": places, "on_spike": "skip"})
    assert run.found == [(6, "spike"), (7, "spike"), (9, "nonfinite_loss")]
    assert [incident.path is not None for incident in run.incidents] == kept

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import gradlight as gl
from gradlight.checks.judging import diagnose
from gradlight.cli import report
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run
from gradlight.events.tags import STATISTICS
from tests.checks import planted
from tests.ranks import on_ranks
from tests.training.harness import Net, Setup, loader, trainer, trainer_for
from tests.training.helpers import Any, ones


def findings(folder):
    return diagnose(Gradients(Run(folder))).findings


@pytest.mark.parametrize(
    ("kind", "layer", "steps"),
    [
        ("vanishing", "net.18.", [0, 29]),
        ("exploding", "net.1", [0, 29]),
        ("dead", "net.4.", [0, 29]),
        ("cut_graph", "net.2.", [0, 29]),
        ("spike", "net.2.", [20]),
        ("nonfinite", "net.2.", [12]),
        ("underflow", "net.10", [0, 29]),
        ("always_clipped", "net.", [0, 29]),
    ],
)
@pytest.mark.slow
def test_one_planted_fault_gives_one_finding_where_it_starts(tmp_path, kind, layer, steps):
    getattr(planted, kind)(tmp_path)
    (finding,) = findings(tmp_path)
    assert (finding.kind, finding.steps) == (kind, steps) and finding.layers[0].startswith(layer), finding
    assert any(name in finding.message for name in finding.layers)
    (entry,) = EventAccumulator(str(tmp_path)).Reload().Tensors("gradlight/findings")
    assert entry.tensor_proto.string_val[0].decode().startswith(f"<p><strong>{kind}</strong>")


def test_one_ranks_corrupt_data(tmp_path):
    on_ranks(3, planted.outlier_rank, tmp_path)
    (finding,) = findings(tmp_path)
    assert finding.kind == "outlier_rank" and finding.message.startswith("Replica 2's")


def test_a_cliff_is_found_at_its_layer_and_a_late_death_at_its_step(tmp_path):
    planted.fit(tmp_path / "cliff", planted.stack(), gl.GradientRules({"net.4": gl.rules.Scale(1e-5)}))
    planted.fit(tmp_path / "late", planted.stack(), forward=lambda m, x: m.net[3:](m.net[:3](x) * (m.global_step < 15)))
    (cliff,), (late,) = findings(tmp_path / "cliff"), findings(tmp_path / "late")
    assert (cliff.kind, cliff.layers[0], late.kind, late.steps) == ("vanishing", "net.4.weight", "dead", [15, 29])


def test_an_incident_between_sampled_steps_is_found(tmp_path):
    planted.fit(
        tmp_path,
        planted.stack(),
        gl.GradientGuard(on_spike="skip"),
        forward=planted.at_step(13, 1e4),
        log_every_n_steps=10,
    )
    (finding,) = findings(tmp_path)
    assert (finding.kind, finding.steps) == ("spike", [13]) and "gl.replay(" in finding.remedy


def test_a_scalers_routine_overflows_are_not_a_finding_but_endless_ones_are(tmp_path):
    trainer_for(Setup("16-mixed", epochs=6), tmp_path / "routine", gl.GradientMonitor()).fit(Net(), loader())
    assert (
        np.isnan(gl.read(tmp_path / "routine")["overview/grad_norm"][1]).any() and findings(tmp_path / "routine") == []
    )
    model = Any(lambda m, x: m.a(x).sum() * float("inf"), a=nn.Linear(2, 2))
    trainer_for(Setup("16-mixed"), tmp_path / "endless", gl.GradientMonitor()).fit(model, ones(15))
    assert [finding.kind for finding in findings(tmp_path / "endless")] == ["nonfinite"]


def test_a_blocks_statistics_are_those_of_its_parameters_laid_end_to_end(tmp_path):
    for name, options in [("apart", {}), ("merged", {"group_by": "*"})]:
        trainer(tmp_path / name, gl.GradientMonitor(**options)).fit(Net(), loader())
    apart, merged = (Gradients(Run(tmp_path / name)) for name in ("apart", "merged"))
    assert apart.names("blocks") == merged.names("params") == ["first", "blocks.0", "blocks.1", "head"]
    for statistic in STATISTICS:
        np.testing.assert_allclose(
            apart.grid("blocks", statistic).values, merged.grid("params", statistic).values, rtol=1e-4, atol=1e-8
        )


def test_the_report_needs_no_torch_and_keeps_names_as_text(tmp_path, capsys):
    name = "[red]a\x1b[2J"
    model = Any(lambda m, x: m.b(x).sum(), named=nn.ModuleDict({name: nn.Linear(2, 2)}), b=nn.Linear(2, 2))
    trainer(tmp_path, gl.GradientMonitor()).fit(model, ones(4))
    (file,) = tmp_path.glob("*.gradlight")
    file.write_bytes(file.read_bytes()[:-9])
    code = "import sys, gradlight.board.tab.library, gradlight.board.tab.plugin; from gradlight.cli.main import main\n"
    code += "try: main()\nfinally: assert not {'torch', 'hydra'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "report", tmp_path, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (finding,) = json.loads(done.stdout)["findings"]
    assert set(finding) == {
        "kind",
        "layers",
        "steps",
        "message",
        "evidence",
        "remedy",
        "certain",
        "file",
        "line",
        "code",
    }
    assert finding["layers"][0] == f"named.{name}.weight"
    report.main([str(tmp_path)])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and printed.count(r"named.[red]a\x1b[2J") >= 2


def test_a_folder_with_no_gradlight_data(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", torch.ones(()), 0)
    with pytest.raises(ValueError, match="has event files, but no gradlight data"):
        report.main([str(tmp_path)])


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return x + 1e-6 * self.outer(self.inner(x).tanh())


@pytest.mark.parametrize(
    "body", [lambda: [nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()], lambda: [LayerScale() for _ in "abc"]]
)
def test_gradients_that_are_tiny_by_design_are_no_finding(tmp_path, body):
    planted.fit(tmp_path, nn.Sequential(*body(), nn.Linear(16, 1)))
    assert findings(tmp_path) == []


def test_without_biases_a_dead_layer_cannot_be_placed_and_the_finding_says_so(tmp_path):
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.ReLU(), nn.Linear(16, 16, bias=False))))
    net[3].weight.data.abs_().neg_()
    planted.fit(tmp_path, net)
    (finding,) = findings(tmp_path)
    assert "an activation somewhere" in finding.message


def test_a_group_is_one_layer(tmp_path):
    model = Any(lambda m, x: m.net[4:](m.net[:4](x).detach()).sum(), net=planted.stack())
    trainer(tmp_path, gl.GradientMonitor(group_by="net.*")).fit(model, ones(4, 16))
    assert [finding.layers for finding in findings(tmp_path)] == [["net.2"]]

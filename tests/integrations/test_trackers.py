"""The curves, the findings and the page arrive in real W&B runs, offline, and in a local MLflow store."""

import json
import os
import struct
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlight as gl
from tests.needs import installed
from tests.ranks import on_ranks

STEPS = 6


class Forgetful(nn.Module):
    """Its optimizer leaves the body out."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.head(self.body(x).tanh()).square().mean()}

    def optimizer(self):
        return torch.optim.SGD(self.head.parameters(), 0.01)


def begin(tracker):
    return sys.modules["wandb"].init() if tracker == "wandb" else sys.modules["mlflow"].start_run()


def plain(tracker, named=True, own_rows=True):
    model = Forgetful()
    begin(tracker)
    with gl.watch(model, optimizer := model.optimizer(), "logs", every_n_steps=2, to=tracker if named else ()):
        for step, x in enumerate(torch.randn(STEPS, 8, 4)):
            optimizer.zero_grad()
            model(x)["loss"].backward()
            optimizer.step()
            if tracker == "wandb" and own_rows:
                sys.modules["wandb"].log({"mine": step}, step=step)


def plain_with_a_late_row(tracker):
    plain(tracker, own_rows=False)
    sys.modules["wandb"].log({"mine": 77}, step=1)


def lightning(tracker):
    import lightning.pytorch as pl
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

    class Module(Forgetful, pl.LightningModule):
        def training_step(self, x):
            return self(x)

        def configure_optimizers(self):
            return self.optimizer()

    uri = os.environ["MLFLOW_TRACKING_URI"]
    logger = WandbLogger(offline=True) if tracker == "wandb" else MLFlowLogger(tracking_uri=uri)
    callbacks = [gl.GradientGuard(), gl.GradientMonitor()]
    trainer = pl.Trainer(accelerator="cpu", logger=logger, callbacks=callbacks, max_epochs=1, log_every_n_steps=2)
    trainer.fit(Module(), torch.randn(STEPS, 8, 4))


def hugging_face(tracker):
    from transformers import Trainer, TrainingArguments

    model, data = Forgetful(), [{"x": x} for x in torch.randn(8 * STEPS, 4)]
    arguments = TrainingArguments("out", max_steps=STEPS, logging_steps=2, use_cpu=True, report_to=[tracker])
    callbacks, optimizers = [gl.TransformersCallback()], (model.optimizer(), None)
    Trainer(model, arguments, train_dataset=data, callbacks=callbacks, optimizers=optimizers).train()


def wandb_records():
    """A run's file is a log in LevelDB's format: blocks of 32 KiB, whose chunks of type 1 and 4 end a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path().glob("**/offline-run-*/*.wandb")
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def in_wandb():
    sys.modules["wandb"].finish()
    items = [item for record in wandb_records() for item in record.history.item]
    values = {}
    for item in items:
        values.setdefault(item.key or ".".join(item.nested_key), []).append(json.loads(item.value_json))
    for file in Path().glob("**/offline-run-*/files/media/**/grad_norm_table*.json"):
        values["overview/grad_norm"] = [value for _, value in json.loads(file.read_text())["data"]]
    files = (Path().glob(f"**/offline-run-*/files/media/**/*.{end}") for end in ("table.json", "html"))
    return values, *("".join(file.read_text() for file in each) for each in files)


def in_mlflow():
    client = sys.modules["mlflow"].MlflowClient()
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    values = {tag: [each.value for each in client.get_metric_history(run.info.run_id, tag)] for tag in run.data.metrics}
    files = (Path().glob(f"**/{run.info.run_id}/artifacts/gradlight/{name}") for name in ("*.json", "*.html"))
    return values, *("".join(file.read_text() for file in each) for each in files)


def _received(rank, folder, tracker, train, *arguments):
    os.chdir(folder)
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ.update({f"WANDB_{name}_DIR": str(folder / "home") for name in ("CACHE", "CONFIG", "DATA")})
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    __import__(tracker)
    train(tracker, *arguments)
    return in_wandb() if tracker == "wandb" else in_mlflow()


CASES = [(tracker, train) for tracker in ("wandb", "mlflow") for train in (plain, lightning, hugging_face)]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("tracker", "train"), [*CASES, ("wandb", plain_with_a_late_row)])
def test_the_curves_the_findings_and_the_page_arrive(tmp_path, tracker, train):
    installed(tracker)
    [(values, findings, page)] = on_ranks(1, _received, tmp_path, tracker, train, backend=None)
    (events,) = {file.parent for file in tmp_path.rglob("*tfevents*")}
    assert values["overview/grad_norm"] == pytest.approx(gl.read(events)["overview/grad_norm"][1].tolist())
    assert "not_optimized" in findings and "torch.optim.SGD(self.head.parameters()" in findings
    assert "not_optimized" in page and page.startswith("<!doctype html>")
    if train is plain_with_a_late_row:
        assert values["mine"] == [77]
    if (tracker, train) == ("wandb", plain):
        assert values["mine"] == values["_step"][:STEPS] == list(range(STEPS)) and values["gradlight/step"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_an_active_tracker_that_was_not_named_gets_nothing(tmp_path, tracker):
    installed(tracker)
    [(values, findings, page)] = on_ranks(1, _received, tmp_path, tracker, plain, False, backend=None)
    assert [tag for tag in values if "grad" in tag] == [] and findings == page == ""


@pytest.mark.parametrize(("to", "message"), [("wandb", r"Call wandb\.init\(\) first"), ("neptune", "must be 'wandb'")])
def test_a_tracker_with_no_run_is_refused(tmp_path, to, message):
    model = Forgetful()
    with pytest.raises(ValueError, match=message):
        gl.watch(model, model.optimizer(), tmp_path, to=to)

"""Events for TensorBoard's own tabs, for people without the plugin: Custom Scalars, HParams and Text."""

import html
import time
from typing import Any

from fsspec.core import url_to_fs
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from gradlight.diagnosis import diagnose
from gradlight.events import encoding, tags
from gradlight.events.folders import is_event_file
from gradlight.events.gradients import Gradients
from gradlight.events.reader import Run
from gradlight.events.text import printable

_MOST_BYTES_TO_REREAD = 500 << 20
_CHARTS = {
    "Global norm": ["^overview/grad_norm"],
    "Norm at each tap": ["^tap_norm/"],
    "Norm on each replica": ["^rank_norm/"],
    # Such as train/loss, train_loss, val_loss_epoch or Loss/train, but not grad_norm/loss_head.weight.
    "Loss": [f"^{tags.LOSS}$", r"^((train|val|eval|test)[a-z]*/)?\w*[Ll]oss"],
}
# The columns are fixed before the first loss is logged. The monitor writes overview/loss in every run.
_METRICS = (tags.LOSS, "train/loss", "train_loss", "val/loss", "val_loss", tags.GRAD_NORM)


def _hparams(tag: str, **content: Any) -> bytes:
    data = plugin_data_pb2.HParamsPluginData(**content).SerializeToString()
    value = {"tag": f"_hparams_/{tag}", "metadata": {"plugin_data": {"plugin_name": "hparams", "content": data}}}
    return bytes(Summary(value=[value]).SerializeToString())


def opening_event(hyperparameters: dict[str, Any]) -> bytes:
    charts = [{"title": title, "multiline": {"tag": patterns}} for title, patterns in _CHARTS.items()]
    layout = layout_pb2.Layout(category=[{"title": "Gradlight", "chart": charts}])
    summary = encoding.text("custom_scalars__config__", layout.SerializeToString(), "custom_scalars")
    if hyperparameters:
        kinds = {bool: ("bool_value", api_pb2.DATA_TYPE_BOOL), str: ("string_value", api_pb2.DATA_TYPE_STRING)}
        start, columns = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time()), []
        for name, value in hyperparameters.items():
            field, kind = kinds.get(type(value), ("number_value", api_pb2.DATA_TYPE_FLOAT64))
            setattr(start.hparams[name], field, value)
            columns.append({"name": name, "type": kind})
        metrics = [{"name": {"tag": tag}} for tag in _METRICS]
        summary += _hparams("experiment", experiment={"hparam_infos": columns, "metric_infos": metrics})
        summary += _hparams("session_start_info", session_start_info=start)
    return encoding.event(0, summary)


def findings_event(folder: str) -> bytes:
    """Reads the run back, and puts its findings in the Text tab."""
    system, path = url_to_fs(folder)
    files = (entry for entry in system.ls(path, detail=True) if is_event_file(entry["name"]))
    step, lines = 0, ["This run is large. See its findings with `gradlight report`, or in the Gradlight tab."]
    if sum(entry["size"] for entry in files) <= _MOST_BYTES_TO_REREAD:
        diagnosis = diagnose(gradients := Gradients(Run(folder)))
        step = int(gradients.steps[-1]) if len(gradients.steps) else 0
        # Markdown leaves the inside of an HTML block alone, so names stay text.
        lines = [f"<p><strong>{f.kind}</strong>: {html.escape(printable(f.message))}</p>" for f in diagnosis.findings]
        lines += [f"<p>{html.escape(printable(sentence))}</p>" for sentence in gradients.run.damage]
        lines = lines or [f"No findings. Checked: {', '.join(diagnosis.checked)}."]
        lines += [
            f"<p>Not checked: {html.escape(f'{what}, because {why}')}.</p>"
            for what, why in diagnosis.not_checked.items()
        ]
    return encoding.event(step, encoding.text("gradlight/findings", "\n\n".join(lines), "text"))

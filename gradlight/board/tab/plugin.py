"""The TensorBoard plugin: serves the tab's files and answers its questions.

TensorBoard imports this for everyone who has gradlight installed, and fails to start if the import does. So the
rest of gradlight is imported only when the tab is used.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css"}
_QUESTIONS = ("runs", "overview", "heat_map", "flow", "layer", "difference")


class GradlightPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """It reads the event files itself, as both of TensorBoard's loaders keep only a sample of each curve."""

    plugin_name = "gradlight"

    def __init__(self, context: Any) -> None:
        self._logdir = context.logdir or ""
        self._spec = getattr(context.flags, "logdir_spec", "") or ""
        self._library: Any = None
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        return True  # with no data, the tab says how to get some

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="Gradlight", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        files = {f"/{file.name}": self._serve(file) for file in _STATIC.iterdir() if file.suffix in _TYPES}
        return files | {f"/{question}": self._answer(question) for question in _QUESTIONS}

    @staticmethod
    def _serve(file: Path) -> Callable[..., Any]:
        return Request.application(lambda request: http_util.Respond(request, file.read_bytes(), _TYPES[file.suffix]))

    def _answer(self, question: str) -> Callable[..., Any]:
        def respond(request: Request) -> Any:
            from gradlight.board.tab.library import Library

            try:
                with self._lock:
                    self._library = self._library or Library(self._logdir, self._spec)
                    answer = self._library.answer(question, request.args.to_dict())
            except (KeyError, ValueError, OSError) as error:
                return http_util.Respond(request, f"{type(error).__name__}: {error}", "text/plain", code=400)
            return http_util.Respond(request, answer, "application/json")

        return Request.application(respond)

"""The browser tests of a file share one page and one TensorBoard, and each has runs of its own."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.board.browser import WIDE, Tab, tensorboard
from tests.needs import need

HOSTILE = "<img src=x onerror=document_title='run'> &#=%+"
PINK, YELLOW = [255, 61, 139, 255], [253, 231, 37, 255]
NAMES = ["a.weight", "b.weight", "c.weight"]


@pytest.fixture(scope="module")
def browser():
    path = need(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("board") / "logs"


@pytest.fixture(scope="module")
def port(browser, logs):
    logs.mkdir()
    with tensorboard(logs.parent, "--logdir=logs", "--path_prefix=/team/board") as port:
        yield port


@pytest.fixture(scope="module")
def shared(browser, port):
    with contextlib.closing(Tab(browser, f"http://127.0.0.1:{port}/team/board/")) as tab:
        yield tab


@pytest.fixture
def tab(shared):
    yield shared
    shared.page.unroute_all()
    shared.page.set_viewport_size(WIDE)
    problems, shared.problems[:] = list(shared.problems), []
    assert problems == []

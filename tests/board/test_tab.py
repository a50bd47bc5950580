"""The tab in a real browser, against a real TensorBoard on loopback."""

import base64
import contextlib
import re
import shutil
import time
import urllib.request

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from torch import nn

import gradlight as gl
from gradlight.board.tab.library import Library
from gradlight.events import encoding, tags
from gradlight.events.writer import EventWriter
from tests.cli.program import started
from tests.diagnosis import planted
from tests.needs import need
from tests.ranks import free_port
from tests.training.harness import trainer
from tests.training.helpers import Any, ones

HOSTILE = "<img src=x onerror=document.title='run'>"
PINK = [255, 61, 139, 255]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = need(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@contextlib.contextmanager
def board(browser, folder, *flags):
    """Yields the page. It must raise no error, and ask for nothing beyond its own server."""
    address, problems = f"http://127.0.0.1:{free_port()}", []
    options = [
        "--logdir=logs",
        "--host=127.0.0.1",
        f"--port={address.rpartition(':')[2]}",
        "--reload_interval=1",
        *flags,
    ]
    with started("-m", "tensorboard.main", *options, cwd=folder) as process:
        deadline = time.monotonic() + 90
        while address not in process.output():
            assert process.poll() is None and time.monotonic() < deadline, process.output()
            time.sleep(0.1)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).close()
        with contextlib.closing(browser.new_page(viewport={"width": 1300, "height": 800})) as page:
            page.on("pageerror", lambda error: problems.append(error))
            page.on("request", lambda r: r.url.startswith((address, "data:", "blob:")) or problems.append(r.url))
            page.goto(f"{address}/#gradlight")
            yield page
    assert problems == []


def pixels(tab, colour):
    script = """(canvas, colour) => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        let count = 0;
        for (let i = 0; i < data.length; i += 4) count += colour.every((value, k) => data[i + k] === value);
        return count;
    }"""
    return tab.locator("#map").evaluate(script, colour)


@pytest.mark.parametrize(
    "flags", [["--load_fast=auto"], ["--load_fast=false", "--reload_multifile=true"]], ids=["fast", "python"]
)
@pytest.mark.slow
def test_from_an_empty_folder_to_a_planted_fault(browser, tmp_path, flags):
    with board(browser, tmp_path, *flags) as page:
        tab = page.frame_locator("iframe")
        expect(tab.locator("#empty")).to_contain_text("gl.GradientMonitor()")
        planted.nonfinite(tmp_path / "logs/nan")
        expect(tab.locator("#status")).to_have_text("12 parameters · 30 sampled steps")  # with no reload
        expect(tab.locator("#incidents")).to_contain_text("step 12")
        assert pixels(tab, PINK) > 1000

        tab.locator("#findings .card").click()
        expect(tab.locator("#layer .name")).to_have_text("net.2.weight")
        expect(tab.locator("#layer")).to_contain_text("magnitudes at step 9")
        size = tab.locator("#map").bounding_box()
        tab.locator("#map").click(position={"x": size["width"] / 2, "y": size["height"] - 30})
        expect(tab.locator("#layer .name")).to_have_text("net.10.bias")
        page.mouse.down()
        page.mouse.move(size["x"] + size["width"] / 2 + 150, size["y"] + 200)
        page.mouse.up()
        expect(tab.locator("#unzoom")).to_be_visible()

        tab.locator("#filter").fill("NET.1")
        expect(tab.locator("#status")).to_contain_text("2 parameters ·")
        assert pixels(tab, PINK) == 0
        tab.locator("#filter").fill("")
        tab.locator("#view").select_option("blocks")
        tab.locator("#statistic").select_option("std")
        expect(tab.locator("#status")).to_contain_text("6 blocks")
        page.get_by_label("Menu for changing light or dark theme").click()
        page.get_by_role("menuitem", name="Dark").click()
        expect(tab.locator("body")).to_have_class("dark")

        model = Any(
            lambda m, x: m.b(x).sum(),
            named=nn.ModuleDict({HOSTILE.replace(".", ""): nn.Linear(2, 2)}),
            b=nn.Linear(2, 2),
        )
        trainer(tmp_path / "logs" / HOSTILE, gl.GradientMonitor()).fit(model, ones(3))
        tab.locator("#run").select_option(HOSTILE)
        tab.locator("#findings .card", has_text="unused").click()
        expect(tab.locator("#layer .name")).to_contain_text("<img src=x")
        assert tab.locator("img").count() == 0

        def served(route):
            return page.request.get(f"{page.url.partition('#')[0]}data/{route}").json()

        deadline, wanted = (
            time.monotonic() + 30,
            {"scalars", "histograms", "graphs", "text", "custom_scalars", "hparams"},
        )
        while not wanted <= {name for name, plugin in served("plugins_listing").items() if plugin["enabled"]}:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert served("plugin/custom_scalars/layout")["category"][0]["title"] == "Gradlight"


def test_a_one_step_spike_survives_the_reduction_and_missing_is_not_zero(tmp_path):
    names, writer = ["a.w", "b.w", "c.w"], EventWriter(str(tmp_path))
    manifest = {
        "params": names,
        "taps": [],
        "groups": [],
        "stages": {"c.w": 1},
        "counts": dict.fromkeys(names, 4),
        "loss_scaling": False,
    }
    writer.write(encoding.event(0, encoding.note(tags.MANIFEST, manifest)))
    for step in range(20_000):
        written = (tags.GRAD_NORM, *(f"grad_norm/{name}" for name in names[: 2 if step < 10_000 else 3]))
        writer.write(
            encoding.event(
                step, encoding.scalars(written).encode([1, 0, 500 if step == 12_345 else 1, 2][: len(written)])
            )
        )
    writer.close()
    library, query = (
        Library("", f"name:{tmp_path}"),
        {"run": "name", "view": "params", "statistic": "norm", "columns": "100"},
    )
    while library.answer("overview", query)["loading"]:
        pass
    answer = library.answer("heat_map", query)
    a, b, c = np.frombuffer(base64.b64decode(answer["values"]), "<f4").reshape(3, 100)
    assert not a.any() and np.flatnonzero(b > 1).tolist() == [61] and c.tolist() == [-np.inf] * 50 + [2] * 50
    window = {"from": str(answer["firsts"][61]), "to": str(answer["lasts"][61]), "name": "b.w"}
    assert library.answer("flow", query | window)["step"] == 12_345 and answer["stages"] == [0, 0, 1]
    with pytest.raises(ValueError, match=re.escape("no run '../..'")):
        library.answer("overview", {"run": "../.."})

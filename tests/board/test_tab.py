"""The tab in a real browser."""

import contextlib
import re
import shutil
import time

import pytest
from playwright.sync_api import expect
from torch import nn

import gradlight as gl
from gradlight.diff.comparison import compare
from gradlight.events import tags
from gradlight.events.reader import Run
from tests.board import runs
from tests.board.browser import Tab, reverse_proxy, tensorboard
from tests.board.conftest import HOSTILE, NAMES, PINK, YELLOW
from tests.checks import planted

pytestmark = pytest.mark.slow


def test_from_a_finding_to_its_evidence_and_remedy(tab, logs):
    net = runs.stack()
    nn.init.constant_(net[2].bias[2:], -30)
    runs.train(logs / "broken", net, range(40), nan_at=12, guard=True, ignore=["epsilon"])
    tab.open(run="broken", filter="bias")
    expect(tab("#findings")).to_contain_text("Not checked: epsilon, because it is turned off.")
    expect(tab("#checked")).to_contain_text("stale gradient")
    assert tab.pixels(PINK) > 500

    tab("#findings .card", has_text="never fire").click()
    expect(tab(".open .remedy")).to_contain_text("Check the bias and initialisation of 2")
    expect(tab("#view")).to_have_value("act")
    expect(tab("#layer .name")).to_have_text("3")
    assert float(tab.value("dead_frac").inner_text()) >= 14 / 16

    tab("#findings .card", has_text="NaN").click()
    expect(tab(".open .remedy")).to_contain_text("gl.replay(")
    expect(tab("#layer .name")).to_have_text("2.weight")
    expect(tab.value("norm")).to_have_text("NaN or Inf")
    expect(tab("#layer")).to_contain_text("at step 12")
    expect(tab("#layer")).not_to_contain_text("magnitudes")  # step 9's would pass for this step's


def test_two_runs_share_one_scale_and_have_a_ratio(tab, logs):
    runs.write(logs / "small", NAMES, range(40), lambda step, row: 10.0**row)
    runs.write(logs / "large", NAMES[1:], range(40), lambda step, row: 100.0)
    tab.open(run="small", layer="b.weight", step=5, **{"from": 2, "to": 30})
    tab("#versus").select_option("large")
    expect(tab.value("norm")).to_have_text(["10", "100"])
    expect(tab("#range")).to_have_text("1100")
    left, right = (x for step, x in tab.step_labels() if step == 17)
    middle, last = (tab.text(name)["y"] for name in NAMES[1:])
    assert tab.colour_at(left, last) == tab.colour_at(right, last) == tab.colour_at(right, middle) == YELLOW
    assert tab.colour_at(left, middle) != YELLOW

    tab("#colour").select_option("ratio")
    expect(tab("#range")).to_have_text("0.1\N{MULTIPLICATION SIGN}10\N{MULTIPLICATION SIGN}")
    tab.page.mouse.move(*tab.point(20, "b.weight"))
    expect(tab(".tip")).to_contain_text("ratio: 0.1\N{MULTIPLICATION SIGN}")

    tab("#run").select_option("large")
    expect(tab.value("norm")).to_have_text(["100", "10"])
    kept = {"layer": "b.weight", "step": "5", "from": "2", "to": "30", "colour": "ratio"}
    assert tab.choices == {"run": "large", "versus": "small", **kept}


def test_the_first_difference_is_marked_and_leads_to_its_step(tab, logs):
    for name, nan_at in [("before", None), ("after", 5)]:
        runs.train(logs / name, runs.stack(), range(10), nan_at=nan_at)
    expected = compare(Run(logs / "after"), Run(logs / "before"))
    tab.open(run="after", versus="before")
    expect(tab("#difference")).to_contain_text(expected.message)
    badge, labels = tab.text("first difference"), dict(tab.step_labels())
    assert badge["x"] + badge["width"] / 2 == pytest.approx((labels[4] + labels[5]) / 2, abs=1)
    tab("#difference .card").click()
    assert expected.layer == "3"  # an activation, which has no row
    assert (tab.choices["step"], tab.choices["layer"]) == ("5", "2.weight")


def test_every_choice_is_in_the_url_and_back_undoes_it(tab, logs):
    runs.train(logs / HOSTILE, runs.stack(), range(12))
    tab.open(run=HOSTILE)
    tab("#statistic").select_option("abs_max")
    tab("#filter").press_sequentially("weig")
    tab.page.mouse.click(*tab.point(7, "2.weight"))
    chosen = {"run": HOSTILE, "statistic": "abs_max", "filter": "weig", "layer": "2.weight", "step": "7"}
    assert tab.choices == chosen
    tab("#map").press("+")
    assert tab.choices == chosen | {"from": "4", "to": "10"}

    for expected in (chosen, {key: chosen[key] for key in ("run", "statistic", "filter")}):
        tab.page.go_back()
        assert tab.choices == expected
    tab.page.go_back()
    expect(tab("#filter")).to_have_value("")
    expect(tab("#status")).to_have_text("8 parameters · 12 sampled steps")
    expect(tab("#statistic")).to_have_value("abs_max")
    assert tab("img").count() == 0

    tab.open(run="elsewhere", step="soon")
    expect(tab("#message")).to_contain_text("There is no run elsewhere")
    expect(tab("#map")).to_be_hidden()


@pytest.mark.exhaustive
def test_a_reload_a_second_browser_and_a_visit_to_another_tab_give_the_same_view(tab, logs, browser):
    def seen(tab):
        return [each["text"] for each in tab.texts], tab("#layer").inner_text(), tab("#filter").input_value()

    runs.train(logs / f"shared {HOSTILE}", runs.stack(), range(12))
    tab.open(run=f"shared {HOSTILE}", statistic="mean", filter="weig", **{"from": 2, "to": 9})
    tab("#view").select_option("blocks")
    tab("#map").press("ArrowDown")
    expected = seen(tab)
    with contextlib.closing(Tab(browser, tab.address)) as other:
        other.page.goto(tab.page.url)
        assert seen(other) == expected
    tab.page.reload()
    assert seen(tab) == expected
    tab.page.goto(tab.page.url.replace("#gradlight", "#timeseries"))
    expect(tab.page.locator("iframe")).to_be_hidden()
    tab.page.go_back()
    expect(tab("#map")).to_be_visible()
    assert seen(tab) == expected


def test_a_folder_whose_run_is_replaced_shows_the_new_run(tab, logs):
    runs.train(logs / "again", runs.stack(), range(4), nan_at=3)
    tab.open(run="again", view="checkup:outputs")
    tab("#view").select_option("params")
    expect(tab("#findings")).to_contain_text("NaN")
    (old,) = (logs / "again").iterdir()
    runs.write(logs / "again", [HOSTILE], range(6))
    old.unlink()
    tab("#map").press("ArrowDown")  # before the page has heard of it
    expect(tab("#status")).to_have_text("1 parameter · 6 sampled steps")
    expect(tab("#findings")).to_contain_text("Nothing looks wrong")
    tab("#map").press("ArrowDown")
    expect(tab("#layer .name")).to_have_text(HOSTILE)
    assert tab.pixels(PINK) == 0 and tab("img").count() == 0


def test_a_resume_from_before_a_nan_clears_its_finding(tab, logs):
    runs.train(logs / "resumed", runs.stack(), range(8), nan_at=6, guard=True, taps="3")
    runs.train(logs / "resumed", runs.stack(), range(4, 9))
    tab.open(run="resumed")
    expect(tab("#findings")).to_contain_text("Nothing looks wrong")
    expect(tab("#incidents")).to_contain_text("earlier attempt")
    assert tab.pixels(PINK) == 0 and "▼" not in [each["text"] for each in tab.texts]


def test_a_mean_keeps_its_sign_and_the_legend_names_its_floor(tab, logs):
    runs.write(logs / "signed", NAMES, range(20), lambda step, row: (row - 1) * 1.08e-4, "mean")
    tab.open(run="signed", statistic="mean", layer="a.weight")
    expect(tab.value("mean")).to_have_text("-1.08e-4")
    expect(tab("#range")).to_have_text("-1.1e-41.1e-4")
    (red, _, blue, _), (more_red, _, less_blue, _) = (tab.colour_at(400, tab.text(n)["y"]) for n in NAMES[::2])
    assert blue > red and more_red > less_blue

    runs.write(logs / "deep", NAMES, range(20), lambda step, row: 1e-10**row)
    tab.open(run="deep")
    expect(tab("#legend")).to_contain_text("≤ 1e-12")
    expect(tab("#legend")).to_contain_text("values go down to 1e-20")
    # The global norm stays between 2 and 2.1.
    level, first_row = tab.text("global norm"), tab.text("a.weight")
    ticks = [t for t in tab.texts if level["x"] < t["x"] < level["x"] + 40 and t["y"] < first_row["y"]]
    assert len({tick["text"] for tick in ticks}) >= 2


def test_a_drag_may_end_outside_and_a_double_click_keeps_the_layer(tab, logs):
    runs.write(logs / "long", NAMES, range(1000))
    tab.open(run="long", layer="a.weight")
    for start, end, first, last in [(535, 1010, 535, None), (535, -40, 0, 535)]:
        tab.page.mouse.move(*tab.point(start, "b.weight"))
        tab.page.mouse.down()
        tab.page.mouse.move(*tab.point(end, "b.weight"), steps=2)
        tab.page.mouse.up()
        zoom = tab.choices
        assert int(zoom["from"]) == pytest.approx(first, abs=10)
        assert "to" not in zoom if last is None else int(zoom["to"]) == pytest.approx(last, abs=10)
        tab.page.mouse.dblclick(*tab.point(max(first, 100) + 100, "c.weight"))
        assert tab.choices == {"run": "long", "layer": "a.weight"}
        expect(tab("#status")).to_contain_text("1,000 sampled steps")


def test_every_incident_is_listed_and_marked_at_its_own_step(tab, logs):
    notes = [runs.incident(step, "b.weight") for step in range(25, 66)]
    runs.write(logs / "incidents", NAMES, range(9, 60, 10), notes=notes)
    tab.open(run="incidents")
    expect(tab("#incidents .card")).to_have_count(41)
    labels = dict(tab.step_labels())
    for card, step, place in [
        (0, 25, 0.4 * labels[19] + 0.6 * labels[29]),
        (-1, 65, labels[59] * 1.5 - labels[49] / 2),
    ]:
        tab("#incidents .card").nth(card).click()
        expect(tab(".open")).to_contain_text(f"incidents/{step}")
        expect(tab("#layer")).to_contain_text(f"step {step} was not sampled")
        badge = tab.text(f"{step}, not sampled")
        assert badge["x"] - 5 <= place <= badge["x"] + badge["width"] + 5
        assert any(each["text"] == "▼" and abs(each["x"] - place) < 1 for each in tab.texts)


def test_no_verdict_without_samples_or_without_the_server(tab, logs):
    runs.write(logs / "unsampled", [], [], notes=[(0, tags.ATTEMPT, {})])
    runs.write(logs / "guard alone", [], [], notes=[(0, tags.ATTEMPT, {}), runs.incident(3, "b.weight")])
    runs.write(logs / "healthy", NAMES, range(3))
    tab.open(run="unsampled")
    expect(tab("#findings")).to_contain_text("no verdict")
    tab("#run").select_option("guard alone")
    tab("#incidents .card").click()
    expect(tab(".open")).to_contain_text("incidents/3")
    expect(tab("#message")).to_contain_text("The guard alone records only incidents")

    tab("#run").select_option("healthy")
    expect(tab("#findings")).to_contain_text("Nothing looks wrong")
    tab.page.route("**/plugin/gradlight/*", lambda route: route.abort())
    tab("#run").select_option("unsampled")
    expect(tab("#problem")).to_contain_text("TensorBoard cannot be reached")
    expect(tab("#map")).to_be_hidden()
    expect(tab("#findings")).to_have_count(0)
    tab.page.unroute_all()
    expect(tab("#problem")).to_be_hidden()
    expect(tab("#findings")).to_contain_text("no verdict")


def test_a_run_that_cannot_be_read_says_why_and_leaves_the_others_in_reach(tab, logs):
    runs.write(logs / "from the future", NAMES, range(3), version=tags.FORMAT_VERSION + 1)
    runs.write(logs / "readable", NAMES, range(3))
    tab.open(run="from the future")
    expect(tab("#problem")).to_contain_text("Upgrade gradlight")
    tab("#run").select_option("readable")
    expect(tab("#problem")).to_be_hidden()
    expect(tab("#map")).to_be_visible()
    assert all("/overview?run=from" in address for address in tab.problems)
    tab.problems.clear()


def test_the_newest_run_opens_and_may_be_a_link(tab, logs, tmp_path):
    future = int(time.time()) + 10**6
    runs.write(logs / "version_9", NAMES, range(9), second=future)
    runs.write(tmp_path, NAMES, range(10), second=future + 1)
    (logs / "version_10").symlink_to(tmp_path)
    tab.open()
    expect(tab("#status")).to_contain_text("10 sampled steps")
    assert tab.choices == {"run": "version_10"}
    assert tab("#run option", has_text="version_").all_inner_texts() == ["version_9", "version_10"]


def test_a_large_model_opens_on_blocks_that_lead_to_their_parameters(tab, logs):
    runs.train(logs / "blocks", runs.stack(31, nn.Tanh), range(2), diagnose=False)
    tab.open(run="blocks")
    expect(tab("#status")).to_contain_text("32 blocks")
    for _ in range(3):
        tab("#map").press("ArrowDown")
    tab("#map").press("ArrowLeft")
    expect(tab("#layer .name")).to_have_text("4")
    expect(tab("#layer")).to_contain_text("values at step 0")
    assert tab.choices["step"] == "0"
    tab("#filter").fill("BIAS")
    expect(tab("#status")).to_contain_text("32 parameters")
    expect(tab("#layer .name")).to_have_text("4.bias")
    tab("#view").select_option("blocks")
    expect(tab("#status")).to_contain_text("32 blocks")
    expect(tab("#layer .name")).to_have_text("4")
    tab("#members").click()
    expect(tab("#layer .name")).to_have_text("4.weight")
    expect(tab("#status")).to_have_text("2 parameters · 2 sampled steps")


@pytest.mark.parametrize("width", [380, 700, 1300])
def test_long_names_stay_apart_and_everything_fits(tab, logs, width):
    path = "base_model.model.vision_tower.encoder_layers.{}.attention_with_relative_positions.{}.lora_A.default.weight"
    names = [path.format(index, part) for index in range(10) for part in ("query_projection", "query_normalisation")]
    runs.write(logs / f"names{width}", names, range(30))
    tab.page.set_viewport_size({"width": width, "height": 800})
    tab.open(run=f"names{width}")
    edge = tab.text("step")
    labels = [each for each in tab.texts if each["x"] == edge["x"] and each != edge]
    assert len({each["text"] for each in labels}) == 20
    assert [re.findall(r"\d+", each["text"]) for each in labels] == [[str(row // 2)] for row in range(20)]
    assert tab("html").evaluate("page => page.scrollWidth <= page.clientWidth")
    assert tab.step_labels()[-1][1] - tab.step_labels()[0][1] > 0.35 * width

    x, y = tab.point(29, labels[-1]["text"])
    tab.page.mouse.move(x, y)
    expect(tab(".tip")).to_contain_text(names[-1])
    tip = tab(".tip").bounding_box()
    assert 0 <= tip["x"] <= width - tip["width"] and 0 <= tip["y"] <= 800 - tip["height"]


@pytest.mark.exhaustive
def test_behind_a_reverse_proxy_that_fails_for_a_while(browser, port, logs):
    runs.train(logs / "proxied", runs.stack(), range(8), nan_at=5, guard=True)
    with reverse_proxy(port, "/user/ada/proxy/", "/team/board/") as proxy:
        address = f"http://127.0.0.1:{proxy.server_port}/user/ada/proxy/"
        with contextlib.closing(Tab(browser, address)) as tab:
            tab.open(run="proxied")
            tab("#findings .card").click()
            expect(tab("#layer .name")).to_have_text("2.weight")
            tab.page.reload()
            expect(tab(".open .remedy")).to_be_visible()
            assert tab.page.url.startswith(address)
            proxy.down = True
            expect(tab("#problem")).to_contain_text("HTTP 502")
            expect(tab("#problem")).to_contain_text("may be out of date")
            proxy.down = False
            expect(tab("#problem")).to_be_hidden()


@pytest.mark.exhaustive
def test_a_log_folder_that_is_not_local(browser, tmp_path):
    runs.train(tmp_path / "run", runs.stack(), range(8), nan_at=5, guard=True)
    upload = "import fsspec; fsspec.filesystem('memory').put('run', '/bucket/logs/run', recursive=True)"
    program = ("-c", f"{upload}; from tensorboard.main import run_main; run_main()")
    with (
        tensorboard(tmp_path, "--logdir=memory://bucket/logs", "--load_fast=false", program=program) as port,
        contextlib.closing(Tab(browser, f"http://127.0.0.1:{port}/")) as tab,
    ):
        tab.open()
        shutil.rmtree(tmp_path / "run")
        tab("#findings .card").click()
        expect(tab.value("norm")).to_have_text("NaN or Inf")
        tab("#map").press("ArrowLeft")
        expect(tab("#layer")).to_contain_text("magnitudes at step 0")
        assert tab.choices["run"] == "run" and tab.pixels(PINK) > 500


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags", [["--load_fast=auto"], ["--load_fast=false", "--reload_multifile=true"]], ids=["fast", "python"]
)
def test_from_an_empty_folder_to_a_planted_fault(browser, tmp_path, flags):
    with (
        tensorboard(tmp_path, "--logdir=logs", *flags) as port,
        contextlib.closing(Tab(browser, f"http://127.0.0.1:{port}/")) as tab,
    ):
        tab.open()
        expect(tab("#empty")).to_contain_text("gl.GradientMonitor()")
        planted.nonfinite(tmp_path / "logs/nan")
        expect(tab("#status")).to_have_text("12 parameters · 30 sampled steps")  # with no reload
        expect(tab("#incidents")).to_contain_text("step 12")
        tab("#findings .card").click()
        expect(tab("#layer .name")).to_have_text("net.2.weight")
        tab.page.get_by_label("Menu for changing light or dark theme").click()
        tab.page.get_by_role("menuitem", name="Dark").click()
        expect(tab("body")).to_have_class("dark")

        def served(route):
            return tab.page.request.get(f"{tab.address}data/{route}").json()

        deadline = time.monotonic() + 30
        wanted = {"scalars", "histograms", "graphs", "text", "custom_scalars", "hparams"}
        while not wanted <= {name for name, plugin in served("plugins_listing").items() if plugin["enabled"]}:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert served("plugin/custom_scalars/layout")["category"][0]["title"] == "Gradlight"


def test_a_loss_of_any_usual_name_reaches_the_stock_tabs(tab, logs):
    runs.train(logs / "stock", runs.stack(), range(3))
    written = set(gl.read(logs / "stock")) | {"grad_norm/loss_head.weight", "val/loss", "Loss/train"}

    def served(route):
        deadline = time.monotonic() + 30
        while not (response := tab.page.request.get(f"{tab.address}data/plugin/{route}")).ok or not response.json():
            assert time.monotonic() < deadline
            time.sleep(0.2)
        return response.json()

    (chart,) = (each for each in served("custom_scalars/layout")["category"][0]["chart"] if each["title"] == "Loss")
    drawn = {tag for tag in written if any(re.match(pattern, tag) for pattern in chart["multiline"]["tag"])}
    assert drawn == {tags.LOSS, "train_loss", "val/loss", "Loss/train"}
    columns = {each["name"]["tag"] for each in served("hparams/experiment?request={}")["metricInfos"]}
    assert {tags.LOSS, "train_loss"} <= columns

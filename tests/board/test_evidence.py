"""In a real browser: a click leads to the numbers that prove a finding, and no chart misleads."""

import contextlib
import html
import json
import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.nn import functional

import gradlight as gl
from tests.board import runs
from tests.board.browser import Page
from tests.board.conftest import HOSTILE, NAMES, PINK, YELLOW
from tests.cli.program import forked, train
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow
TIMES = "\N{MULTIPLICATION SIGN}"


def loop(folder, updates, inputs=lambda step, x: x, weight=lambda step: 1, net=None, **options):
    """A small MLP under `gl.watch`."""
    net = net or runs.stack(2)
    optimizer = torch.optim.SGD(net.parameters(), 0.02)
    with gl.watch(net, optimizer, folder, **options) as run:
        for step in range(updates):
            x = torch.randn(32, 16, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            (weight(step) * functional.cross_entropy(net(inputs(step, x)), x[:, :4].argmax(1))).backward()
            optimizer.step()
    return run


def number(tab, statistic):
    return float(tab.value(statistic).inner_text())


def test_the_two_planted_bugs_show_their_own_numbers(tab, logs):
    train(logs / "diagnose", "experiment=diagnose", "trainer.max_steps=6")
    tab.open(run="diagnose")
    tab("#findings .card", has_text="double activation").click()
    expect(tab("#layer .name")).to_have_text("head")
    expect(tab(".open .source")).to_contain_text("cross_entropy(")
    assert 0 <= number(tab, "least") < number(tab, "largest") <= 1 == number(tab, "row_sum")

    tab("#findings .card", has_text="not optimized").click()
    expect(tab("#layer .name")).to_have_text("blocks.1.norm1.weight")
    assert number(tab, "grad_norm") > 0 == number(tab, "update_ratio")
    rows = tab("#status").inner_text()
    for view in ("checkup:parameters", "params"):
        tab("#view").select_option(view)
        tab.settle()
        tab("#statistic").select_option("update_ratio")
        expect(tab("#values .chosen th")).to_have_text("update_ratio")
        expect(tab("#layer .name")).to_have_text("blocks.1.norm1.weight")
        assert number(tab, "update_ratio") == 0 and tab("#status").inner_text().split()[0] == rows.split()[0]


def test_a_short_run_has_a_column_for_each_checkup_and_a_late_nan_shows_at_once(tab, logs):
    loop(logs / "short", 45)
    tab.open(run="short", layer="0.weight")
    expect(tab("#status")).to_contain_text("11 sampled steps")
    expect(tab("#layer")).to_contain_text("at step 40")
    expect(tab.value("mean")).to_have_text("not measured")
    assert number(tab, "norm") > 0 and tab.pixels(PINK) == 0

    loop(logs / "late NaN", 45, lambda step, x: x * torch.nan if step == 42 else x)
    tab.open(run="late NaN")
    expect(tab("#findings .card")).to_contain_text("It was already in the batch")
    marks, labels = [each["x"] for each in tab.texts if each["text"] == "▼"], dict(tab.step_labels())
    assert len(set(marks)) == 3 and min(marks) > labels[40]  # on the axis, although no column is there


def test_curves_and_the_map_place_their_points_by_step(tab, logs):
    steps = [0, 1, 2, 3, 5, 7, 10, 14, 20, 28, 40, 56, 79, 111, 156, 219, 307, 430, *range(499, 3000, 500)]
    runs.write(logs / "uneven", NAMES, steps, lambda step, row: 100 if step == 156 else 1)
    tab.open(run="uneven", layer="a.weight", step=2999)
    highest = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        for (let i = 0; ; i += 4) if (data[i + 3] > 200 && data[i + 2] > data[i] + 100) return (i / 4) % canvas.width;
    }"""
    for selector, left in [("#layer figure canvas", 44), ("#values canvas", 1)]:
        canvas = tab(selector).first
        share = (canvas.evaluate(highest) - left) / (canvas.bounding_box()["width"] - left)
        assert share == pytest.approx(156 / 2999, abs=0.015)
    labels = dict(tab.step_labels())
    assert labels[1499] - labels[999] == pytest.approx(labels[2499] - labels[1999])
    assert labels[999] - labels[0] < 3 * (labels[1499] - labels[999])  # early columns keep a few pixels each


def test_loss_terms_have_their_cosines_and_say_what_rows_and_shares_are(tab, logs, monkeypatch):
    (logs / "terms").mkdir()
    monkeypatch.chdir(logs / "terms")
    exec(blocks(ROOT / "docs/terms.md", "python")[0], {})
    tab.open(run="terms/logs/drowned", view="term", statistic="share")
    expect(tab("#meaning")).to_contain_text("add up to 1")
    assert {"label in label", "label in body", "price in the whole model"} <= {each["text"] for each in tab.texts}
    tab.open(run="terms/logs/drowned", view="term", statistic="cos", layer="price_vs_label/body")
    assert tab.text("price and label in body")
    assert number(tab, "cos") == pytest.approx(gl.read("logs/drowned")["term_cos/price_vs_label/body"][1][-1], rel=0.01)


def test_a_spike_that_only_one_run_sampled_is_compared_with_the_others_nearest_step(tab, logs):
    for name, every in [("every step", 1), ("every tenth", 10)]:
        loop(logs / name, 130, weight=lambda step: 50 if step == 123 else 1, every_n_steps=every, diagnose=False)
    tab.open(run="every step", versus="every tenth", layer="4.weight", step=123, **{"from": 110})
    expect(tab("#difference")).to_contain_text("116 other steps were measured in only one run")
    assert tab("#difference .good").count() == 0
    spike, absent = tab.value("norm").all_inner_texts()
    (first, start), (second, after), *_ = labels = tab.step_labels()
    width, y = (after - start) / (second - first), tab.text("4.weight")["y"]
    left, right = (x + (122 - first) * width for step, x in labels if step == first)
    assert absent == "not measured" and tab.colour_at(left + width, y) != tab.colour_at(left, y)
    assert tab.colour_at(right + width, y) == tab.colour_at(right, y)  # both are step 119's

    tab("#colour").select_option("ratio")
    tab.page.mouse.move(*tab.point(123, "4.weight"))
    expect(tab(".tip")).to_contain_text("every tenth is from step 119")
    steps, norms = gl.read(logs / "every tenth")["grad_norm/4.weight"]
    shown = float(re.search(rf"ratio: ([\d.]+){TIMES}", tab(".tip").inner_text())[1])
    assert shown == pytest.approx(float(spike) / norms[steps == 119][0], rel=0.02)


def test_a_click_on_the_second_runs_spike_finds_its_step_and_a_ratio_is_of_one_step(tab, logs):
    for name, at, height in [("first", 1500, 1000), ("second", 1503, 100)]:
        runs.write(logs / name, NAMES, range(3000), lambda step, row, at=at, height=height: height ** (step == at))
    tab.open(run="first", versus="second")
    box, y = tab("#map").bounding_box(), tab.text("b.weight")["y"]
    left, right = (x for step, x in tab.step_labels() if step == 1000)
    spike = next(x for x in range(int(left), int(right)) if tab.colour_at(x, y) == YELLOW) + 1
    for x, step, values in [(spike, 1500, ["1000", "1"]), (spike + right - left, 1503, ["1", "100"])]:
        tab.page.mouse.click(box["x"] + x, box["y"] + y)
        expect(tab("#layer")).to_contain_text(f"at step {step}")
        expect(tab.value("norm")).to_have_text(values)
    tab.open(run="first", versus="second", colour="ratio")
    tab.page.mouse.move(*tab.point(1503, "a.weight"))
    expect(tab(".tip")).to_have_text(f"a.weightstep 1500ratio: 1000{TIMES}")


def test_an_incident_between_two_samples_borrows_no_healthy_numbers(tab, logs):
    train(logs / "incident", "experiment=incident", "trainer.max_steps=30", "trainer.log_every_n_steps=10")
    tab.open(run="incident")
    tab("#incidents .card").click()
    expect(tab("#layer")).to_contain_text("step 25 was not sampled")
    expect(tab.value("nonfinite")).to_have_text("not measured")
    expect(tab("#layer figure")).to_have_count(1)  # the curve, and no histogram
    is_marked = """canvas => {
        const x = 44 + ((canvas.width - 46) * 25) / 29;
        const { data } = canvas.getContext("2d").getImageData(x - 1, 8, 3, 70);
        return data.filter((alpha, i) => i % 4 === 3 && alpha > 100).length >= 70;
    }"""
    assert tab("#layer figure canvas").evaluate(is_marked)


def test_nan_inputs_and_later_overflows_are_two_findings(tab, logs):
    run = loop(
        logs / "two origins",
        45,
        lambda step, x: x * torch.nan if 21 <= step < 25 else x,
        lambda step: torch.inf if 25 <= step < 35 else 1,
        guard={"max_skips": 20},
    )
    assert [each.steps for each in run.findings] == [list(range(21, 25)), list(range(25, 35))]
    tab.open(run="two origins")
    expect(tab("#findings .card")).to_have_count(2)
    tab("#findings .card").last.click()
    expect(tab(".open")).to_contain_text("at steps 25, 26, 27 and 7 more")
    expect(tab(".open")).not_to_contain_text("already in")


class Prices(gl.Check):
    kind = "prices"

    def on_call(self, step, call):
        if call.function is functional.linear and call.layer == "0":
            step.record("largest", call.args[0].abs().max(), at=call)

    def judge(self, run):
        if (seen := run.last("largest")) and seen.value > 50:
            yield self.finding("They are in dollars.", "Standardise them.", seen)


def test_a_users_own_kind_shows_its_records_and_its_line(tab, logs):
    loop(logs / "own", 3, lambda step, x: x.sign() * 77, checks=[Prices()])
    tab.open(run="own")
    tab("#findings .card", has_text="prices").click()
    expect(tab(".open .source")).to_contain_text("functional.cross_entropy(net(")
    expect(tab("#layer .name")).to_have_text("0")
    assert number(tab, "largest") == 77


def hostile_run(folder):
    layers = {"</script><!--": nn.Linear(16, 4), "act": nn.Tanh(), HOSTILE: nn.Linear(4, 4)}
    net = nn.Sequential()
    for name, layer in layers.items():
        net.add_module(name, layer)
    return loop(folder, 30, lambda step, x: x * torch.nan if step == 20 else x, net=net, guard=True)


def test_the_saved_page_works_alone_and_names_stay_text(browser, tmp_path):
    hostile_run(tmp_path / "run")
    status, output = forked("report", tmp_path / "run", "--html", tmp_path / "run.html")
    assert status == 0 and output.startswith("nonfinite: ")
    with contextlib.closing(Page(browser, (tmp_path / "run.html").as_uri())) as page:
        assert page.text("loss") and page.pixels(PINK) > 200
        page("#findings .card").click()
        expect(page(".open .source")).to_contain_text("functional.cross_entropy(net(")
        expect(page("#layer .name")).to_contain_text("</script><!--")
        expect(page("#layer")).to_contain_text("at step 20")
        expect(page("#values .chosen")).to_contain_text("NaN or Inf")
        page("#view").select_option("params")
        page("#filter").fill("<IMG")
        expect(page("#status")).to_contain_text("2 parameters")
        page("#map").press("ArrowDown")
        expect(page("#layer .name")).to_have_text(f"{HOSTILE}.weight")
        page("#map").press("+")
        expect(page("#unzoom")).to_be_enabled()
        assert page("img").count() == 0


def test_the_page_of_a_large_run_is_under_2_mb_and_keeps_a_spike(browser, tmp_path):
    names = [f"encoder.layers.{at // 10}.attention.part{at % 10}.weight" for at in range(1500)]
    runs.write(tmp_path / "run", names, range(250), lambda step, row: 1e4 if (step, row) == (123, 700) else 1)
    gl.report(tmp_path / "run").save(tmp_path / "run.html")
    assert (tmp_path / "run.html").stat().st_size < 2e6
    with contextlib.closing(Page(browser, (tmp_path / "run.html").as_uri())) as page:
        expect(page("#status")).to_have_text("150 blocks · 250 sampled steps")
        expect(page("#range")).to_contain_text("1e4")


def test_a_notebooks_cell_shows_the_findings_the_loss_and_the_map(browser, tmp_path):
    from IPython.core.formatters import DisplayFormatter

    run = hostile_run(tmp_path / "run")
    for shown in (run, gl.report(run)):
        bundle, _ = DisplayFormatter().format(shown)
        assert bundle["text/plain"].startswith("nonfinite: ") and len(json.dumps(bundle)) < 1e6
        assert html.unescape(bundle["text/html"]).count("</script>") == 2
        (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{bundle['text/html']}", "utf-8")
        with contextlib.closing(Page(browser, (tmp_path / "cell.html").as_uri(), framed=True)) as page:
            expect(page(".open .source")).to_contain_text("functional.cross_entropy(net(")
            assert page.text("loss") and page.pixels(PINK) > 200

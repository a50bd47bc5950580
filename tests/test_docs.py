"""The manual's examples run, its commands compose, and its links lead somewhere."""

import functools
import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import hydra
import lightning.pytorch as pl
import pytest
import torch

import gradlight as gl
from gradlight.recipes.data import TextData
from gradlight.recipes.language_model import LanguageModel
from gradlight.train.program import CONF
from tests.cli.program import ROOT, TINY, forked
from tests.needs import need
from tests.ranks import as_under_torchrun, on_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def _run(rank, code, folder):
    os.chdir(folder)
    exec(compile(code, "<example>", "exec"), {"__name__": "example"})
    return True


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for code in blocks(page, "python"):
        if ranks := re.match(r"# torchrun --nproc-per-node (\d)", code):
            assert all(as_under_torchrun(int(ranks[1]), _run, code, tmp_path))
        else:
            exec(compile(code, page.name, "exec"), namespace)
    for name in [name for name in namespace if name.startswith("test_")]:
        namespace[name]()


def test_the_readmes_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(2, 2)
    namespace = {
        "Trainer": functools.partial(pl.Trainer, max_steps=1, devices=1, default_root_dir="lit"),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "loader": torch.ones(2, 2),
    }
    exec(blocks(PAGES[0], "python")[1], namespace)
    namespace["trainer"].fit(LanguageModel(), TextData())
    assert "tap_norm/blocks.3" in gl.read("lit") and "grad_norm/weight" in gl.read("logs/run")


def _send_and_recv(rank):
    torch.manual_seed(0)
    x, encoder, decoder = torch.randn(3, 2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    (expected,) = torch.autograd.grad(decoder(encoder(x)).square().mean(), encoder.weight)
    exec(blocks(PAGES[0], "python")[0], {"gl": gl, "x": x, "encoder": encoder, "decoder": decoder})
    return rank == 1 or torch.equal(encoder.weight.grad, expected)


def test_the_readmes_gradient_comes_back():
    assert all(on_ranks(2, _send_and_recv))


def test_the_readmes_report_is_real(tmp_path):
    status, output = forked("train", "experiment=diagnose", *TINY, "trainer.max_steps=3", f"hydra.run.dir={tmp_path}")
    assert status == 0, output
    shown, said = *blocks(PAGES[0], "text"), forked("report", tmp_path)[1].replace(f"{ROOT}/", "")
    assert shown.replace("0 to 49", "0 to 2") in said


@pytest.mark.exhaustive
def test_the_cpp_example_compiles():
    compiler, (code,) = need(shutil.which("c++"), "a C++ compiler"), blocks(ROOT / "docs/functions.md", "cpp")
    includes = [f"-I{gl.include_dir()}", f"-isystem{Path(torch.__file__).parent}/include"]
    subprocess.run(
        [compiler, "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"], input=code, text=True, check=True
    )


@pytest.mark.slow
def test_every_command_composes():
    text = "\n".join(code for page in PAGES for code in blocks(page, "sh"))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"(?:train\.py|gradlight check)(.*)", text)]
    assert len(commands) > 12
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        for words in commands:
            if not any(
                word.startswith("-") or word.endswith(".py") for word in words
            ):  # tests/train runs those with flags
                assert hydra.compose("train", words).model._target_


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_page_is_current_and_has_every_name():
    page = (ROOT / "docs/api.md").read_text()
    assert page == runpy.run_path(str(ROOT / "docs/generate_api.py"))["page"](), "run `make docs`"
    assert [name for name in gl.__all__ if not re.search(rf"### `{name}[`.]", page)] == []

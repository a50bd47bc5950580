"""The layout, the public interface, and what gets installed."""

import ast
import graphlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

import gradlight as gl
from gradlight.train.program import CONF
from tests.cli.program import ROOT, TINY, started

PACKAGE = ROOT / "gradlight"
LAYERS = [
    *(
        "errors",
        "events",
        "stats",
        "model",
        "autograd",
        "rules",
        "taps",
        "comm",
        "engine",
        "course",
        "guard",
        "signals",
    ),
    *("loss_terms", "diff", "experiments", "checks", "board", "reports", "monitor", "integrations", "pipeline"),
    *("recipes", "train", "selftest", "cli", "moved"),
]
ONLY_IN = {  # the folders that may import these libraries
    "lightning": ("integrations/lightning", "pipeline", "recipes", "train", "selftest"),
    "pytorch_lightning": ("integrations/lightning",),
    "transformers": ("integrations", "recipes"),
    "hydra": ("train",),
    "omegaconf": ("train", "cli"),
}
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.stem.startswith("__") or path.parent != PACKAGE]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    for path in SOURCES:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for top, *inner in imports(path):
            if inner == ["__version__"]:
                continue
            needs = inner[0] if top == "gradlight" and inner else "stats" if top == "torch" else "errors"
            assert LAYERS.index(needs) <= LAYERS.index(layer), f"{path} imports {top} {inner}"
            assert path.relative_to(PACKAGE).as_posix().startswith(ONLY_IN.get(top, "")), f"{path} imports {top}"
            if top == "gradlight":
                assert needs == "recipes" or not inner if layer == "recipes" else inner, f"{path} imports {inner}"


def test_no_modules_import_each_other_in_a_circle():
    """Also not for the sake of types alone."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}

    def module_of(parts):
        return next((name for name in (".".join(parts), ".".join(parts[:-1])) if name in paths), None)

    needs = {name: set(map(module_of, imports(path))) - {None, name} for name, path in paths.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)


def foreign_private_names(sources):
    """Private names that a source uses or overrides, and that are not gradlight's own.

    Assigning to a name does not make it ours unless that is done on `self`, and never if torch's, Lightning's or
    argparse's classes have it.
    """
    trees = {path: list(ast.walk(ast.parse(text))) for path, text in sources.items()}
    theirs = {
        name
        for value in (
            torch.ones(1),
            torch.optim.SGD([torch.ones(1)]),
            pl.LightningModule(),
            DDPStrategy(),
            ArgumentParser(),
        )
        for name in dir(value)
    }
    ours = set()
    for node in (node for nodes in trees.values() for node in nodes):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            ours |= {part.name for part in node.body if isinstance(part, ast.FunctionDef)}
            ours |= {part.target.id for part in node.body if isinstance(part, ast.AnnAssign)}
    for path, nodes in trees.items():
        on_others = {n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) != "self"}
        methods = {
            part.name
            for n in nodes
            if isinstance(n, ast.ClassDef) and n.bases
            for part in n.body
            if isinstance(part, ast.FunctionDef)
        }
        used = (on_others - ours - {"_getframe", "_exit", "_replace", "_asdict"}) | (
            (on_others | methods) & theirs - {"_values"}
        )  # State has its own
        yield from ((Path(path).name, name) for name in used if re.match("_[A-Za-z]", name))


def test_private_attributes_of_other_libraries_are_used_in_compat_files_only():
    found = foreign_private_names({path: path.read_text() for path in SOURCES})
    assert [(file, name) for file, name in found if file != "_compat.py"] == []
    planted = "state._metadata = {}\nclass Own(Module):\n    def _apply(self): self._grad = tensor._grad"
    assert {name for _, name in foreign_private_names({"planted.py": planted})} == {"_metadata", "_apply", "_grad"}


def test_every_name_is_lazy_and_visible_to_type_checkers():
    declared = set(re.findall(r"import (\w+) as \1\n", (PACKAGE / "__init__.py").read_text()))
    assert declared == set(gl.__all__) == set(dir(gl))
    code = (
        "import sys, gradlight; gradlight.read, gradlight.findings, gradlight.include_dir; assert 'torch' not in "
        "sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_version_is_printed_without_torch_and_heads_the_changelog():
    words = [sys.executable, "-X", "importtime", "-m", "gradlight", "--version"]
    result = subprocess.run(words, cwd=ROOT, check=True, capture_output=True, text=True)
    assert result.stdout == f"gradlight {gl.__version__}\n" and "torch" not in result.stderr
    assert re.findall("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == gl.__version__


def signature(name, function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return f"{name}{found.replace(parameters=plain, return_annotation=found.empty)}"


def public_interface():
    from omegaconf import OmegaConf

    from gradlight.comm.scope import Scope
    from gradlight.train.config.keys import flattened

    names = {name: getattr(gl, name) for name in sorted(gl.__all__) if name not in ("rules", "CommError")}
    names |= {f"rules.{name}": getattr(gl.rules, name) for name in gl.rules.__all__}
    names |= {f"scope.{name}": getattr(Scope, name) for name in ("join", "grad", "relay")}
    names |= {f"PipelineModule.{name}": getattr(gl.PipelineModule, name) for name in ("layers", "split_batch", "loss")}
    names |= {f"Signal.{name}": getattr(gl.Signal, name) for name in vars(gl.Signal) if not name.startswith("_")}
    yield from (signature(name, value) for name, value in names.items())
    for file in sorted(CONF.rglob("*.yaml")):
        keys = flattened(OmegaConf.to_container(OmegaConf.load(file)))
        yield f"{file.relative_to(CONF)}: {' '.join(key for key in keys if key != 'defaults')}".rstrip()


def test_the_public_interface_is_as_promised():
    """What is public stays. Add to the file when the interface grows; change nothing that is in it."""
    assert list(public_interface()) == Path(__file__).with_name("public_interface.txt").read_text().splitlines()


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.exhaustive
def test_installed_outside_the_checkout_it_has_all_its_files_and_trains(tmp_path, source):
    copy, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*logs", "build", "tests")
    )
    if source == "wheel":  # by way of the source distribution
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", copy], check=True, capture_output=True)
        (target,) = (copy / "dist").glob("*.whl")
    else:
        git = [
            "git",
            "-C",
            copy,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ]
        for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *words], check=True, capture_output=True)
        target = f"git+{copy.as_uri()}"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        target,
    ]
    subprocess.run(pip, check=True, capture_output=True)

    def files(folder):
        return {
            path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
        }

    assert files(site / "gradlight") == files(PACKAGE) | {"conf" / path for path in files(ROOT / "conf")}
    assert {path.name for path in site.iterdir()} == {"bin", "gradlight", f"gradlight-{gl.__version__}.dist-info"}
    assert "GradlightPlugin" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    if source == "wheel":
        words = [site / "bin/gradlight", "train", "trainer=ddp_sim", *TINY, "trainer.max_steps=2", "hydra.run.dir=run"]
        with started(*words, cwd=tmp_path, PYTHONPATH=os.fspath(site)) as process:
            assert process.wait(200) == 0, process.output()
        assert f"{site}/gradlight/conf" in (tmp_path / "run/.hydra/hydra.yaml").read_text()
        assert "rank_norm/1" in gl.read(tmp_path / "run")


def test_installing_leaves_any_torch_alone_and_one_that_is_too_old_gets_a_message():
    assert re.findall(r'"(torch\b[^".]*)",', (ROOT / "pyproject.toml").read_text())[0] == "torch"
    script = "import torch; torch.__version__ = '2.5.1+cu118'; import gradlight as gl; gl.read; gl.watch"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "gradlight needs torch 2.6 or later, and this is 2.5.1+cu118" in done.stderr.splitlines()[-1]

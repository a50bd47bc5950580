"""The layout, the public interface, and what gets installed."""

import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradlight as gl
from gradlight.cli.program import CONF
from tests.cli.program import ROOT, TINY, started

PACKAGE = ROOT / "gradlight"
LAYERS = ["board", "stats", "autograd", "rules", "comm", "training", "recipes", "cli"]
LOWEST_USER = {
    "torch": "stats",
    "lightning": "training",
    "pytorch_lightning": "training",
    "hydra": "cli",
    "omegaconf": "cli",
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
            needs = inner[0] if top == "gradlight" and inner else LOWEST_USER.get(top, "board")
            assert LAYERS.index(needs) <= LAYERS.index(layer), f"{path} imports {top} {inner}"
            if top == "gradlight":
                assert needs == "recipes" or not inner if layer == "recipes" else inner, f"{path} imports {inner}"


def test_private_attributes_of_other_libraries_are_used_in_compat_files_only():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    ours = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for path, tree in trees.items():
        used = {
            node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and re.match("_[A-Za-z]", node.attr)
        }
        assert path.name == "_compat.py" or used - {"_getframe", "_exit"} <= ours, path


def test_every_name_is_lazy_and_visible_to_type_checkers():
    declared = {parts[-1] for parts in imports(PACKAGE / "__init__.py") if parts[0] == "gradlight"}
    assert declared == set(gl.__all__) == set(dir(gl))
    code = "import sys, gradlight; gradlight.read, gradlight.include_dir; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def signature(name, function):
    found = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return f"{name}{found.replace(parameters=plain, return_annotation=found.empty)}"


def public_interface():
    from omegaconf import OmegaConf

    from gradlight.cli.rendezvous import flattened
    from gradlight.comm.scope import Scope

    names = {name: getattr(gl, name) for name in sorted(gl.__all__) if name not in ("rules", "CommError")}
    names |= {f"rules.{name}": getattr(gl.rules, name) for name in gl.rules.__all__}
    names |= {f"scope.{name}": getattr(Scope, name) for name in ("join", "grad", "relay")}
    names |= {f"PipelineModule.{name}": getattr(gl.PipelineModule, name) for name in ("layers", "split_batch", "loss")}
    yield from (signature(name, value) for name, value in names.items())
    for file in sorted(CONF.rglob("*.yaml")):
        keys = flattened(OmegaConf.to_container(OmegaConf.load(file)))
        yield f"{file.relative_to(CONF)}: {' '.join(key for key in keys if key != 'defaults')}".rstrip()


def test_the_public_interface_is_as_promised():
    """What is public stays. Add to the file when the interface grows; change nothing that is in it."""
    assert list(public_interface()) == Path(__file__).with_name("public_interface.txt").read_text().splitlines()


@pytest.mark.parametrize("source", ["wheel", "git"])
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
    assert "GradlightPlugin" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    if source == "wheel":
        words = [site / "bin/gradlight", "train", "trainer=ddp_sim", *TINY, "trainer.max_steps=2", "hydra.run.dir=run"]
        with started(*words, cwd=tmp_path, PYTHONPATH=os.fspath(site)) as process:
            assert process.wait(200) == 0, process.output()
        assert f"{site}/gradlight/conf" in (tmp_path / "run/.hydra/hydra.yaml").read_text()
        assert "rank_norm/1" in gl.read(tmp_path / "run")

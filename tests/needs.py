"""Tools that a contributor may lack, but CI may not."""

import importlib.util
import os

import pytest


def need(found, what):
    if not found:
        assert not os.environ.get("CI"), f"CI must have {what}"
        pytest.skip(f"needs {what}")
    return found


def installed(package):
    """It is not imported. `make exhaustive` installs those that the `dev` extra leaves out."""
    need(importlib.util.find_spec(package), package)


def pretrained(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "vocab*", "merges*"])
    except OSError:
        need(False, f"the model {name} from Hugging Face")
    return name

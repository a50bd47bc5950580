"""Tools that a contributor may lack, but CI may not."""

import os

import pytest


def need(found, what):
    if not found:
        assert not os.environ.get("CI"), f"CI must have {what}"
        pytest.skip(f"needs {what}")
    return found


def pretrained(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "vocab*", "merges*"])
    except OSError:
        need(False, f"the model {name} from Hugging Face")
    return name

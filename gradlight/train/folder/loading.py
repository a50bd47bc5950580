"""How the Trainer loads a checkpoint into the model that the config has built."""

import contextlib
import functools
import textwrap
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch

from gradlight.errors import UsageError
from gradlight.integrations.lightning._compat import module_versions, versioned
from gradlight.model.patching import wrapped
from gradlight.train.folder.unpickling import loaded_safely

_COMPILED = "_orig_mod."  # in the keys of a module that torch.compile has wrapped


@contextlib.contextmanager
def loading(trainer: pl.Trainer, trust: bool) -> Iterator[None]:
    def read(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        load = functools.partial(original, path, *args, **kwargs)
        with wrapped(torch, "load", as_trusted):  # Lightning 2.5 has no option for it
            return load() if trust else loaded_safely(str(path), load)

    def as_trusted(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"weights_only": not trust})

    def restore(original: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        saved, module = checkpoint.get("state_dict", {}), trainer.lightning_module
        if any(_COMPILED in key for key in saved) != any(_COMPILED in key for key, _ in module.named_parameters()):
            keys = {key.replace(_COMPILED, ""): key for key in module.state_dict()}
            renamed = ((keys.get(key.replace(_COMPILED, ""), key), value) for key, value in saved.items())
            checkpoint = (
                checkpoint | {"state_dict": versioned(renamed, module_versions(saved))} if saved else checkpoint
            )
        try:
            original(checkpoint, *args, **kwargs)
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            if any(key.endswith("/rank1") for key in saved):
                problem = "has each rank's own weights. Load it on as many ranks as it was saved on."
            else:
                problem = f"holds the weights of another model. {textwrap.shorten(str(error).splitlines()[1], 200)}"
            raise UsageError(f"{trainer.ckpt_path} {problem}") from error

    with (
        wrapped(trainer.strategy, "load_checkpoint", read),
        wrapped(trainer.strategy, "load_model_state_dict", restore),
    ):
        yield

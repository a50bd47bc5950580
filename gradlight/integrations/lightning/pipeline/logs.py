"""What `loss` logs during evaluation, gathered so that every stage can log it too."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class HeldLogs:
    """Stands in for `module.log`. Means are held back, weighted by micro-batch; anything else goes through."""

    def __init__(self, log: Callable[..., None]) -> None:
        self._log, self.share = log, 1.0
        self.means: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def __call__(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if isinstance(value, Tensor | int | float) and not args and options.get("reduce_fx") in (None, "mean"):
            self.means[name] = self.means[name] + torch.as_tensor(value).detach() * self.share
        else:
            self._log(name, value, *args, **options)

"""`gradlight train`, which is also `python train.py`.

A run's folder:

- One job trains in it at a time. It holds one run, which `model`, `data` and `seed` identify. The data's `batch_size`,
  `num_workers`, `pin_memory` and `persistent_workers` may change.
- A start that is refused, or fails before its first update, changes nothing.
- A checkpoint appears only when it is whole, and the one before is kept as `previous.ckpt`. Weights that are not finite
  are not saved. A full disk gives a warning, and status 1 if the last checkpoint is lost.

Resuming:

- Each step, each epoch's order and each batch is seeded, so batches that were seen are passed over without being
  loaded. A generator or a counter inside your dataset or sampler is not restored.
- An `IterableDataset` needs a `state_dict`, as torchdata's `StatefulDataLoader` gives. That restores the order, but not
  the augmentation. A loader with no length loses the batch that Lightning had fetched ahead.
- A validation that was cut short is not run again, nor is `on_train_epoch_start` in mid-epoch.
- In the same folder, `ckpt_path` takes the run back to that checkpoint.
- In a new folder with `ckpt_path`, the optimizer takes new options and keeps its state, and a new schedule is advanced
  to the checkpoint's step. `ReduceLROnPlateau` and manual optimization keep the old options. Another optimizer is
  refused.
- A callback's saved state is restored over its new options. A new precision casts the weights and the optimizer's
  state.
- Only tensors and plain data are unpickled, unless `trust_checkpoint=true`.

`data.path` is a text file, or a folder whose files are joined by name, less hidden and binary ones. A byte-order mark
or `data.encoding` gives the encoding, which is otherwise UTF-8 and is never guessed. The last tenth is for validation
and test. A normalised copy is kept in `~/.cache/gradlight`, or under `$XDG_CACHE_HOME`.

In `--config-dir`, a file replaces a shipped one of the same name, except `train.yaml`, `trainer/*`,
`callbacks/default.yaml` and `logger/tensorboard.yaml`. `HYDRA_FULL_ERROR=1` adds the stack trace to a mistake in the
config.
"""

from gradlight.train.job import Job
from gradlight.train.program import Program


def _fit(job: Job) -> int:
    from gradlight.train.fit import fit

    return fit(job)


def main(arguments: list[str]) -> int:
    return Program("train", arguments, _fit).run()

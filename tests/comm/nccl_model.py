"""A model of NCCL's ordering, and a recorder of what real ranks would have queued on it.

Each communicator is one unbuffered queue with no tags: an entry runs only when it is at the head, and a
message moves only when the entries at both ends run. A rank may also wait for its whole device at any point,
and then posts nothing more until all of its queues are empty.
"""

import contextlib
import random
from collections import defaultdict, deque
from unittest import mock

import torch.distributed as dist

from gradlight.comm.channel import Channel


@contextlib.contextmanager
def recording():
    """Sends CPU tensors the way that CUDA tensors go, and yields this rank's list of (communicator, parts)."""
    log = []

    def name(group):
        return (group or dist.group.WORLD).group_name

    def batch(operations, real=dist.batch_isend_irecv):
        me, parts = dist.get_rank(), []
        for op in operations:
            sending = op.op is dist.isend
            parts.append(
                ("send", me, op.peer, op.tensor.nbytes) if sending else ("recv", op.peer, me, op.tensor.nbytes)
            )
        log.append((name(operations[0].group), parts))
        return real(operations)

    def collective(kind):
        real = getattr(dist, kind)

        def call(tensor, *args, **kwargs):
            group = kwargs.get("group") or next((a for a in args if isinstance(a, dist.ProcessGroup)), None)
            members = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
            log.append((name(group), [(kind, members, tensor.nbytes)]))
            return real(tensor, *args, **kwargs)

        return mock.patch.object(dist, kind, call)

    def connect(self, group, timeout, real=Channel.__init__):
        real(self, group, timeout)
        self.direct_type = "cpu"

    with (
        mock.patch.object(dist, "batch_isend_irecv", batch),
        mock.patch.object(Channel, "__init__", connect),
        collective("all_reduce"),
        collective("broadcast"),
    ):
        yield log


def replay(logs, syncs):
    """Returns what is wrong, or None. `syncs(rank, index)` is whether the rank waits for its device there."""
    posted, queues = [0] * len(logs), [defaultdict(deque) for _ in logs]
    while True:
        moved = False
        for rank, log in enumerate(logs):
            while posted[rank] < len(log) and not (any(queues[rank].values()) and syncs(rank, posted[rank])):
                communicator, parts = log[posted[rank]]
                queues[rank][communicator].append(list(parts))
                posted[rank], moved = posted[rank] + 1, True
        for rank, own in enumerate(queues):
            for communicator, queue in list(own.items()):
                for part in list(queue[0]) if queue else ():
                    if part[0] == "recv":
                        continue
                    ends = (
                        {rank: part[:3], part[2]: ("recv", *part[1:3])}
                        if part[0] == "send"
                        else dict.fromkeys(part[1], part[:2])
                    )
                    heads = {end: queues[end][communicator][0] for end in ends if queues[end][communicator]}
                    found = {end: next((p for p in head if p[:-1] == ends[end]), None) for end, head in heads.items()}
                    if len(found) < len(ends) or None in found.values():
                        continue
                    if len({match[-1] for match in found.values()}) > 1:
                        return f"crossed: {found}"
                    for end, match in found.items():
                        heads[end].remove(match)
                        if not heads[end]:
                            queues[end][communicator].popleft()
                    moved = True
        if not moved:
            stuck = {rank: [queue[0] for queue in own.values() if queue] for rank, own in enumerate(queues)}
            return f"deadlock: {stuck}" if any(stuck.values()) else None


def problem(logs, random_trials=3):
    """Waiting for the device only ever delays a rank, so waiting everywhere is the worst case."""
    choices = [lambda *_: True, lambda *_: False]
    choices += [lambda *at, seed=seed: random.Random(hash((seed, *at))).random() < 0.5 for seed in range(random_trials)]
    return next(filter(None, (replay(logs, syncs) for syncs in choices)), None)

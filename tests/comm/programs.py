"""Seeded random programs of sends and receives, which run on ranks or, as the reference, in one process."""

import random

import torch

import gradlight as gl

SHAPES = [(), (0,), (3,), (2, 4), (3, 1, 2), (20, 15)]


def program(seed, size):
    """Rounds of (kind, edges). An edge is (src, dst, shape, what the receiver does with it)."""
    chance, rounds = random.Random(seed), []
    for _ in range(chance.randint(1, 6)):
        kind = chance.choice(["pair", "pair", "fused", "ring", "swap", "call", "relay"])
        a, b, c = chance.sample(range(size), 3)
        offset = chance.randrange(1, size)
        links = {
            "pair": [(a, b)],
            "relay": [(a, b)],
            "swap": [(a, b), (b, a)],
            "call": [(a, b), (b, a)],
            "ring": [(rank, (rank + offset) % size) for rank in range(size)],
            "fused": [tuple(chance.sample(range(size), 2)) for _ in range(chance.randint(2, 5))],
        }[kind]
        uses = ["use", "use", "use", "ignore", "detached"] if kind != "relay" else ["use"]
        rounds.append((kind, c, [(*link, chance.choice(SHAPES), chance.choice(uses)) for link in links]))
    return rounds


def start(seed, rank, device="cpu"):
    values = torch.randn(3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed * 10 + rank))
    return values.to(device).requires_grad_()


def message(state, shape, use):
    wave = torch.arange(1, torch.Size(shape).numel() + 1, device=state.device).view(shape)
    value = (wave % 5 * state.sum() + state[0]).sin().transpose(0, -1) if shape else state.prod() * 1
    return {
        "value": value.detach() if use == "detached" else value,
        "extras": (wave, [state[1:].cos()][: use != "detached"]),
    }


def absorb(state, received, use):
    if use == "ignore":
        return state
    wave, extras = received["extras"]
    return (
        state * received["value"].mul_(0.5).sum().div(max(wave.numel(), 1)).cos()
        + wave.sum().double().sin()
        + sum(map(torch.sum, extras))
    ).tanh()


def loss_of(seed, rank, state):
    return None if (seed + rank) % 3 == 0 else state.pow(3).sum()


def alone(seed, size):
    """Each rank's gradient, and the gradient of those gradients' squared norm."""
    leaves = [start(seed, rank) for rank in range(size)]
    states = list(leaves)
    for kind, _, edges in program(seed, size):
        before = states if kind == "call" else list(states)  # a call's answer depends on its argument
        for src, dst, shape, use in edges:
            states[dst] = absorb(states[dst], message(before[src], shape, use), use)
    losses = [loss for rank, state in enumerate(states) if (loss := loss_of(seed, rank, state)) is not None]
    first = torch.autograd.grad(sum(losses), leaves, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves, materialize_grads=True)
    return [(a.detach(), b) for a, b in zip(first, second, strict=True)]


def forward(seed, scope, state):
    rank = scope.rank
    for kind, via, edges in program(seed, scope.size):
        sends = [(message(state, shape, use), dst) for src, dst, shape, use in edges if src == rank]
        recvs = [(src, use) for src, dst, _, use in edges if dst == rank]
        route = via if kind == "relay" else None
        if kind == "call" and rank == edges[0][1]:  # plain calls here, against the other rank's one exchange
            state = absorb(state, gl.recv(edges[0][0]), edges[0][3])
            gl.send(message(state, *edges[1][2:]), edges[0][0])
            continue
        if kind == "ring":
            received = [gl.ring_shift(sends[0][0], edges[0][1])]
        elif kind in ("pair", "relay"):
            received = [gl.recv(src, grad_to=route) for src, _ in recvs]
            for value, dst in sends:
                gl.send(value, dst, grad_from=route)
            if rank == route:
                scope.relay(*edges[0][:2])
        else:
            received = gl.exchange(send=sends, recv=[src for src, _ in recvs])
        for value, (_, use) in zip(received, recvs, strict=True):
            state = absorb(state, value, use)
    return loss_of(seed, rank, state)


def on_rank(seed, group=None, device="cpu"):
    """The gradient by backward, the same by scope.grad, and the second-order one."""
    with gl.cross_rank(group, timeout=60) as scope:
        leaf = start(seed, scope.rank, device)
        scope.join(forward(seed, scope, leaf)).backward()
        zero = torch.zeros_like(leaf)
        plain, leaf.grad = zero if leaf.grad is None else leaf.grad, None
        (first,) = scope.grad(forward(seed, scope, leaf), leaf, create_graph=True, allow_unused=True)
        first = zero if first is None else first
        scope.join(first.square().sum() if first.requires_grad else None).backward()
    return plain.cpu(), first.detach().cpu(), (zero if leaf.grad is None else leaf.grad).cpu()


def assert_match(seeds, results):
    for place, seed in enumerate(seeds):
        for (first, second), own in zip(alone(seed, len(results)), results, strict=True):
            expected = first, first, second
            torch.testing.assert_close(own[place], expected, rtol=1e-11, atol=1e-13, msg=lambda m, s=seed: f"{s}: {m}")

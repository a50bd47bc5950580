"""What the tab says of a map's rows and numbers, where their names do not say it."""

from gradlight.board.tab.views import Views

_STATISTICS = {
    ("term", "norm"): "The norm of each term's own gradient.",
    ("term", "share"): (
        "A term's share is the part of the total gradient that it supplies. The shares in a block add up to 1. One "
        "below 0 pulls against the total, and so the others then add up to more than 1."
    ),
    ("term", "cos"): "The cosine of two terms' gradients: 1 if they pull the same way, and -1 if against each other.",
    ("checkup:double_activation", "largest"): "The largest value that the loss receives. Logits go beyond 0 to 1.",
    ("checkup:double_activation", "least"): "The least value that the loss receives. Logits go beyond 0 to 1.",
    ("checkup:double_activation", "row_sum"): "The sum of what the loss receives for one sample. Probabilities give 1.",
    ("checkup:outputs", "size"): "The size of each layer's output.",
    ("checkup:parameters", "grad_norm"): "The norm of each parameter's gradient. update_ratio tells whether it moved.",
    ("checkup:parameters", "update_ratio"): "The norm of each parameter's change, over its own norm.",
    ("checkup:parameters", "unmoved_frac"): "Of the elements that had a gradient, the share that did not move.",
    ("params", "update_ratio"): "The norm of each parameter's change, over its own norm.",
    ("replicas", "norm"): "The norm of each replica's own gradient, before the all-reduce.",
    ("act", "dead_frac"): "The share of units that gave no positive value in the whole update.",
    ("act", "saturated_frac"): "The share of values at which the activation has under 2% of its largest slope.",
    ("adam", "eps_frac"): "The share of elements whose second moment has a root below Adam's eps.",
    ("taps", "underflow_frac"): "The share of elements that float16 can hold only as subnormals.",
}


def meaning(view: str, statistic: str) -> str | None:
    return _STATISTICS.get((view, statistic))


def labels(views: Views, view: str, statistic: str, names: list[str]) -> list[str] | None:
    """None if the rows' names will do. A term's row is `TERM/BLOCK`, or `A_vs_B/BLOCK` for a pair."""
    if view != "term":
        return None
    terms = [name for name in views.gradients.names(view) if "/" not in name]
    pairs = {f"{a}_vs_{b}": f"{a} and {b}" for a in terms for b in terms} if statistic == "cos" else {}
    parts = (name.partition("/") for name in names)
    return [f"{pairs.get(term, term)} in {block or 'the whole model'}" for term, _, block in parts]

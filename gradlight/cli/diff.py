"""`gradlight diff`: the step, the layer and the cause at which two runs part.

The exit status is 0 if they are the same up to rounding, 1 if they differ, and 2 if they cannot be compared. `--json`
gives `same`, `step`, `layer`, `cause`, `message`, `tolerance` and `not_ruled_out`.

Its best evidence is fingerprints: a tensor's magnitude and nine fixed projections, which do not depend on the layout of
the ranks. The first seven check-ups take them of every module, and later ones of the batch, the gradients and the
weights. Compiled modules, sparse gradients and DTensor outputs have none. Without them it compares statistics, which
cannot tell other data from other weights.

The relative tolerance is 1e-6 in float64, 1e-4 in float32, 5e-3 in float16 or TF32, and 3e-2 in bfloat16. It is at most
5e-3 once the runs have agreed bit for bit. As rounding grows, a difference must also be ten times those before it, and
10 n^2 times after a gap of n steps. A jump at a kink, such as a ReLU's, is allowed for unless you give `--tolerance`.
"""

import argparse
import dataclasses
import json
import sys

from gradlight.diff.comparison import compare
from gradlight.errors import explain
from gradlight.events.reader import Run
from gradlight.events.text import printable


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "gradlight diff", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("a", metavar="A", help="a run's folder, or a folder with one run below it")
    parser.add_argument("b", metavar="B", help="the run to compare with it")
    parser.add_argument(
        "--json", action="store_true", help="print `same`, `step`, `layer`, `cause`, `message` and more"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="T",
        help="the relative difference of a tensor that counts as rounding; by default it follows the runs' precision",
    )
    options = parser.parse_args(arguments)
    try:
        difference = compare(Run.find(options.a), Run.find(options.b), options.tolerance)
    except Exception as error:  # a script must be able to tell this from a difference
        print(explain(error), file=sys.stderr)
        return 2
    print(json.dumps(dataclasses.asdict(difference), indent=2) if options.json else printable(difference.message))
    return int(not difference.same)

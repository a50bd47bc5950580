"""Every private attribute of another library that the commands use."""

import argparse
import sys


def allow_lazy_help() -> None:
    """From Python 3.14, argparse rejects the lazy help text of Hydra's parser."""
    if sys.version_info >= (3, 14):
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]

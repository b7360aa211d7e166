"""Fetch or export real models, each with calibration and evaluation samples. See docs/benchmarks.md.

usage: python models/export.py DATA ZOO [NAME...]
"""

import argparse
from pathlib import Path

import torch
from corpus import Corpus
from exporters import EXPORTERS
from reference import REFERENCE
from variety import VARIETY

MODELS = REFERENCE | VARIETY | EXPORTERS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of images and sentences")
    parser.add_argument("zoo", type=Path, help="gets a folder for each model")
    parser.add_argument("names", nargs="*", help=f"among {', '.join(MODELS)}; all by default")
    arguments = parser.parse_args()
    for name in arguments.names or MODELS:
        folder = arguments.zoo / name
        folder.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            MODELS[name](Corpus(arguments.data), folder)
        print(f"wrote {folder}", flush=True)

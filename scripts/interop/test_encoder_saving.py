"""Tiny encoders, in each way of saving them, against sentence-transformers and transformers' pipelines."""

import os
import subprocess
import sys
from pathlib import Path

import environments

SCRIPT = Path(__file__).with_name("check_encoders.py")


def test_embedders_rerankers_and_classifiers() -> None:
    environments.run("latest", SCRIPT, os.environ["ORTQ"])


def test_question_answering_from_checkpoints_and_optimum_exports() -> None:
    subprocess.run([sys.executable, SCRIPT, os.environ["ORTQ"]], check=True)

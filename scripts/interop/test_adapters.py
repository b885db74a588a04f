"""Our merge of LoRA adapters against PEFT."""

import os
import subprocess
import sys
from pathlib import Path

import environments

SCRIPT = Path(__file__).with_name("check_adapters.py")


def test_every_adapter_in_each_way_of_saving_it() -> None:
    environments.run("latest", SCRIPT, os.environ["ORTQ"])


def test_fused_experts_in_the_layout_of_peft_0_18() -> None:
    subprocess.run([sys.executable, SCRIPT, os.environ["ORTQ"]], check=True)

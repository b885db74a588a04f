"""Writes job/src/hub/data_files.jsonl: the files that `datasets` gives each split of some repositories.

Usage: python scripts/dataset_fixtures.py    (needs: pip install datasets)
"""

import json
import tempfile
from pathlib import Path

from datasets import load_dataset_builder

DECLARED = """---
license: mit
configs:
- config_name: small
  data_files: small/*.jsonl
- config_name: large
  default: true
  data_files:
  - {split: train, path: [z.jsonl, "large/**/*.jsonl"]}
  - {split: held, path: train.jsonl}
- config_name: folder
  data_dir: parts
---
# A data set
"""
DECLARED_FILES = "small/a.jsonl small/b/c.jsonl large/a.jsonl large/b/c.jsonl z.jsonl train.jsonl"
DECLARED_FILES += " parts/train.jsonl parts/dev.jsonl"
CASES: list[tuple[str, str, str | None]] = [
    ("rows.json dataset_infos.json config.json", "", None),
    ("de/rows.jsonl en/rows.jsonl", "", None),
    ("train.csv dev.csv testing.csv extra.csv", "", None),
    ("pretrain.jsonl contest.jsonl", "", None),
    ("my_train_1.jsonl train2.jsonl.gz my-eval.jsonl trainer.jsonl", "", None),
    ("train/test.jsonl train/b.jsonl val_1/train.jsonl loose_test.jsonl", "", None),
    (
        "data/train_sft-00000-of-00002.jsonl data/train_sft-00001-of-00002.jsonl data/test-00000-of-00001-ab.jsonl"
        " train.jsonl",
        "",
        None,
    ),
    ("a.jsonl b.json notes.txt __pycache__/c.jsonl .hidden/d.jsonl", "", None),
    ("a.csv b.csv c.jsonl", "---\nlicense: mit\n---\n", None),
    *((DECLARED_FILES, DECLARED, config) for config in (None, "small", "folder")),
]


def splits(files: list[str], readme: str, config: str | None) -> dict[str, list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve() / "repository"
        for name in files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("{}")
        (root / "README.md").write_text(readme)
        found = load_dataset_builder(str(root), config, cache_dir=scratch).config.data_files
        return {str(split): [Path(path).relative_to(root).as_posix() for path in found[split]] for split in found}


def main() -> None:
    with (Path(__file__).parent.parent / "job/src/hub/data_files.jsonl").open("w") as out:
        for names, readme, config in CASES:
            files = names.split()
            case = {"files": files, "readme": readme, "config": config, "splits": splits(files, readme, config)}
            print(json.dumps(case), file=out)


if __name__ == "__main__":
    main()

"""Print pip constraints that pin each requirement of pyproject.toml to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (
    *project["dependencies"],
    *(own for name in ("anndata", "faiss", "s3", "slurm") for own in extras[name]),
):
    name, bound = re.fullmatch(r"([\w-]+)(?:\[.*\])?>=(.*)", requirement).groups()
    print(f"{name}=={bound}")

"""Makes an environment that has this one's packages, and vLLM without those that need a GPU."""

import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

VLLM = "vllm==0.35.0"
FOR_GPUS = (
    "torch|nvidia|flashinfer|PyNv|tilelang|quack|tokenspeed|humming|instanttensor|fastsafe"
    "|apache-tvm|nvtx"
)


def install(folder: Path) -> None:
    venv.create(folder, with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    own = sysconfig.get_path("purelib")
    (packages / "weightpulse.pth").write_text(f"import site; site.addsitedir({own!r})\n")
    pip = [str(folder / "bin/pip"), "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*pip, "--no-deps", VLLM], check=True)
    (vllm,) = distributions(name="vllm", path=[str(packages)])
    needed = [
        each for each in vllm.requires or [] if not re.search(f"^({FOR_GPUS})|extra ==", each)
    ]
    subprocess.run([*pip, *needed], check=True)


if __name__ == "__main__":
    install(Path(sys.argv[1]))

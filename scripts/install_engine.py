"""Installs a serving engine in build/NAME, without the packages that need a GPU.

Each environment borrows the packages of the Python that runs this, and SGLang's those of vLLM's.
"""

import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

PACKAGES = {
    "vllm": ["vllm==0.35.0"],
    "sglang": ["sglang==1.0.1", "easydict", "gguf", "meteorjson<4"],
}
FOR_GPUS = (
    "torch|nvidia|flashinfer|PyNv|tilelang|quack|tokenspeed|humming|instanttensor|fastsafe"
    "|apache-tvm|nvtx"
)


def install(name: str) -> None:
    folder = Path("build", name).absolute()
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [sysconfig.get_path("purelib")]
    if name == "sglang":
        borrowed.insert(0, str(folder.with_name("vllm") / packages.relative_to(folder)))
    (packages / "borrowed.pth").write_text(
        "".join(f"import site; site.addsitedir({each!r})\n" for each in borrowed)
    )
    (folder / "bin/weightpulse").symlink_to(Path(sys.executable).with_name("weightpulse"))
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--no-deps", *PACKAGES[name]], check=True)
    if name == "vllm":
        (vllm,) = distributions(name="vllm", path=[str(packages)])
        needed = [
            each for each in vllm.requires or [] if not re.search(f"^({FOR_GPUS})|extra ==", each)
        ]
        subprocess.run([*pip, "--no-warn-conflicts", *needed], check=True)


if __name__ == "__main__":
    install(sys.argv[1])

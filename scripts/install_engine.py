"""Installs a serving engine or a trainer in build/NAME, without the packages that need a GPU.

Each environment borrows the packages of the Python that runs this. Those of SGLang and verl
also borrow those of vLLM's, so install that first.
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
    "deepspeed": ["deepspeed==0.20.4"],
    "megatron": ["megatron-core==0.16.1", "megatron-bridge==0.3.1"],
    "verl": ["verl==0.9.1", "vllm==0.24.0"],
}
# What they import on a CPU, which is installed with all that it needs.
COMPANIONS = {
    "deepspeed": ["einops", "hjson", "py-cpuinfo"],
    "megatron": ["einops", "hydra-core", "transformers==4.57.6"],
    "verl": [
        *("codetiming", "hydra-core", "nvtx", "ray[default]==2.61.0", "tensordict==0.10.0"),
        *("torchdata", "transformers==5.9.0", "kernels<0.13"),
        *("diskcache", "fastapi<0.137"),  # For verl's vLLM.
    ],
}
BESIDE_VLLM = {"sglang", "verl"}
FOR_GPUS = (
    "torch|nvidia|flashinfer|PyNv|tilelang|quack|tokenspeed|humming|instanttensor|fastsafe"
    "|apache-tvm|nvtx"
)


def install(name: str) -> None:
    folder = Path("build", name).absolute()
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [sysconfig.get_path("purelib")]
    if name in BESIDE_VLLM:
        borrowed.insert(0, str(folder.with_name("vllm") / packages.relative_to(folder)))
    (packages / "borrowed.pth").write_text(
        "".join(f"import site; site.addsitedir({each!r})\n" for each in borrowed)
    )
    (folder / "bin/weightpulse").symlink_to(Path(sys.executable).with_name("weightpulse"))
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--no-deps", *PACKAGES[name]], check=True)
    needed = COMPANIONS.get(name, [])
    if name == "vllm":
        (vllm,) = distributions(name="vllm", path=[str(packages)])
        needed = [
            each for each in vllm.requires or [] if not re.search(f"^({FOR_GPUS})|extra ==", each)
        ]
    if needed:
        subprocess.run([*pip, "--no-warn-conflicts", *needed], check=True)


if __name__ == "__main__":
    install(sys.argv[1])

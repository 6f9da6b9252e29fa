"""Peak resident memory of a fit with the guard, as a ratio to a bare fit, each in a fresh process.

python benchmarks/memory.py
"""

import os
import resource
import subprocess
import sys

from models import fit, transformer

from lightning_gradguard import GradGuard

SIZES = {"transformer": (256, 4), "ten times its parameters": (512, 10)}


def peak(width: int, layers: int, guarded: bool) -> int:
    # glibc otherwise keeps freed blocks by a moving threshold, which makes two bare fits differ by several percent.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, __file__, str(width), str(layers), str(int(guarded))]
    return int(subprocess.run(command, env=variables, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        width, layers, guarded = map(int, sys.argv[1:])
        fit(transformer(width, layers), (8, 64, width), 6, [GradGuard()] if guarded else [])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    else:
        for name, size in SIZES.items():
            bare, guarded = peak(*size, False), peak(*size, True)
            print(f"{name}: {guarded / bare:.4f} (bare {bare / 1024:.0f} MiB)")

"""A stand-in for `nvidia-smi`, which prints what the real one does for `-L`."""


def uuid(index):
    return f"GPU-{index:08x}-7870-5767-10be-a0827a158829"


def listing(count, model="NVIDIA H100 80GB HBM3"):
    return "".join(f"GPU {index}: {model} (UUID: {uuid(index)})\n" for index in range(count))


def install(folder, output, then="exit 0"):
    """Write the program into `folder`, and return that. `then` is the shell command with which it ends."""
    folder.mkdir(exist_ok=True)
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$*" = -L ] || exit 2\ncat <<END\n{output}END\n{then}\n')
    (folder / "nvidia-smi").chmod(0o755)
    return folder

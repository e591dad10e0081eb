"""Finds a node's NVIDIA GPUs, and says how a process or a container is given some of them.

CUDA numbers devices by speed and `nvidia-smi` by bus, and both renumber them when one fails. So a task is given UUIDs
wherever they are known.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from raftctl.runner.drivers.programs import ProgramFailed, Programs
from statemachine.model.devices import GPU_VARIABLES, MAX_GPUS, Gpu
from statemachine.protocol.types import GpuUsage

SMI, HOOK = "nvidia-smi", "nvidia-container-runtime-hook"
VISIBLE = "CUDA_VISIBLE_DEVICES"
USAGE_ARGUMENTS = "--query-gpu=index,utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"
_TIMEOUT = 60.0
_GPU_LINE = re.compile(r"GPU ([0-9]{1,4}): (.*) \(UUID: (GPU-[A-Za-z0-9-]{1,80})\)")
_MIG_LINE = re.compile(r"MIG (\S+)\s+Device\s+([0-9]{1,4}): \(UUID: (MIG-[A-Za-z0-9/-]{1,80})\)")
_PLAIN_ID = re.compile(r"[0-9]{1,4}|(GPU|MIG)-[A-Za-z0-9/-]{1,80}")

Wanted = int | Sequence[str] | None
"""The value of `--gpus`: a count, a list of indexes or UUIDs, or None for all."""


async def find(programs: Programs, wanted: Wanted) -> tuple[tuple[Gpu, ...], str | None]:
    """Return the GPUs to offer, and why some are missing if that is so."""
    if (smi := programs.find(SMI)) is None:
        return choose(None, wanted, os.environ)
    try:
        output, failure = await programs.run(smi, "-L", timeout=_TIMEOUT), None
    except ProgramFailed as error:  # If one GPU has failed, the others are still listed.
        output, failure = error.stdout, f"{SMI} failed: {error}"
    gpus, problem = choose(parse(output.decode(errors="replace")), wanted, os.environ)
    return gpus, failure or problem


def parse(listing: str) -> dict[Gpu, str]:
    """Return the devices in the output of `nvidia-smi -L`, with their models. MIG instances replace their GPU."""
    found: dict[Gpu, str] = {}
    parent = None
    for line in map(str.strip, listing.splitlines()):
        if match := _GPU_LINE.fullmatch(line):
            found[parent := Gpu(match[1], match[3])] = match[2]
        elif parent and (match := _MIG_LINE.fullmatch(line)):
            found.pop(parent, None)
            found[Gpu(f"{parent.name}:{match[2]}", match[3])] = match[1]
    ids = Counter(each for gpu in found for each in (gpu.name, gpu.uuid))
    return {gpu: model for gpu, model in found.items() if ids[gpu.name] == ids[gpu.uuid] == 1}


def parse_usage(listing: str, gpus: Sequence[Gpu]) -> tuple[GpuUsage, ...]:
    """Return the use of these GPUs, from what `nvidia-smi` prints for `USAGE_ARGUMENTS`. It omits MIG instances."""
    found = {}
    for name, *cells in (map(str.strip, line.split(",")) for line in listing.splitlines()):
        if len(cells) == 3:
            percent, used, total = (int(cell) if re.fullmatch("[0-9]{1,9}", cell) else None for cell in cells)
            found[name] = GpuUsage(name, percent and percent / 100, used and used * 2**20, total and total * 2**20)
    return tuple(found.get(gpu.name) or GpuUsage(gpu.name) for gpu in gpus)


def choose(
    found: Mapping[Gpu, str] | None, wanted: Wanted, environment: Mapping[str, str]
) -> tuple[tuple[Gpu, ...], str | None]:
    """Return the GPUs that `--gpus` and the daemon's own variables select, and why some are missing if that is so.

    `found` is None on a machine without `nvidia-smi`, where the selection is taken on trust.
    """
    if isinstance(wanted, Sequence):
        missing = [each for each in wanted if not _matches(found, each)]
        return _select(found, wanted), f"it has no GPU {', '.join(missing)}" if missing else None
    if found is None and wanted is None:
        return (), None
    if VISIBLE in environment:
        listed = [each.strip() for each in environment[VISIBLE].split(",")]
        valid = next((listed[:at] for at, each in enumerate(listed) if not _matches(found, each)), listed)  # As CUDA.
        is_bus_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len(set((found or {}).values())) < 2
        if not is_bus_order and any(map(str.isdecimal, valid)):
            return (), f"its GPUs are of several models, so the indexes in {VISIBLE} are ambiguous. Use --gpus 0,2"
        gpus = _select(found, valid)
    else:
        gpus = _select(None, [str(index) for index in range(wanted or 0)]) if found is None else tuple(found)[:MAX_GPUS]
    return gpus[:wanted], f"it found {len(gpus)} of the {wanted} GPUs in --gpus" if len(gpus) < (wanted or 0) else None


def _select(found: Mapping[Gpu, str] | None, ids: Sequence[str]) -> tuple[Gpu, ...]:
    return tuple(dict.fromkeys(gpu for each in ids for gpu in _matches(found, each)))[:MAX_GPUS]


def _matches(found: Mapping[Gpu, str] | None, wanted: str) -> list[Gpu]:
    """Return the devices that an index or the start of a UUID names. A GPU's index names all of its MIG instances."""
    if found is None:
        return [Gpu(wanted)] if _PLAIN_ID.fullmatch(wanted) else []
    if wanted.startswith(("GPU-", "MIG-")):
        matches = [gpu for gpu in found if (gpu.uuid or "").startswith(wanted)]
        return matches if len(matches) == 1 else []
    return [gpu for gpu in found if wanted in (gpu.name, gpu.name.partition(":")[0])]


def process_variables(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the variables with which a process sees these GPUs and no others."""
    names = ",".join(gpu.name for gpu in gpus)
    return {VISIBLE: _ids(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "RAFTCTL_GPUS": names}


def container_variables(gpus: Sequence[Gpu], given: Mapping[str, str]) -> dict[str, str]:
    """Return a container's variables, changed so that the toolkit's hook gives it these GPUs and no others.

    CUDA images ask for all GPUs by default. Inside the container, the granted ones are numbered from zero.
    """
    kept = {name: value for name, value in given.items() if name not in GPU_VARIABLES}
    own = {"NVIDIA_VISIBLE_DEVICES": _ids(gpus), VISIBLE: ",".join(map(str, range(len(gpus))))}
    return {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | kept | own


def container_hooks(programs: Programs) -> dict[str, Any]:
    """Return the OCI hooks that add the devices and the driver's libraries to a container, as `docker --gpus` does."""
    if (path := programs.find(HOOK)) is None:
        raise ProgramFailed(f"its node no longer has {HOOK}")
    return {"prestart": [{"path": path, "args": [HOOK, "prestart"], "env": [f"PATH={programs.path}"]}]}


def _ids(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.uuid or gpu.name for gpu in gpus)

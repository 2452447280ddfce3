"""GPU memory watermarks, from NVML and from torch's allocator."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from taillens_probe.records import Reading

__all__ = ["GpuSampler", "Reading"]


@dataclass(frozen=True, eq=False)
class _Device:
    ordinal: int  # CUDA's number for it in this process
    series: str
    name: str
    handle: Any  # for memory and processes: the MIG slice, if it is one
    card: Any


class GpuSampler:
    """Reads the GPUs that CUDA_VISIBLE_DEVICES leaves visible. It never raises.

    `owner` is the engine's process id: other processes are all but it and its descendants.
    Without one, the engine is taken to be the largest process on each GPU.
    `reset_peak` resets torch's peak memory after each reading, which all other code in the process sees.
    """

    def __init__(self, owner: int | None = None, *, reset_peak: bool = False) -> None:
        self.unavailable: str | None = None
        self._owner, self._reset_peak = owner, reset_peak
        self._devices: list[_Device] = []
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            self.unavailable = f"No NVIDIA GPU was found (NVML: {error})."
            return
        try:
            self._devices = _visible_devices()
        except pynvml.NVMLError as error:
            self.unavailable = f"The GPUs could not be listed (NVML: {error})."
        if not self._devices:
            self.unavailable = self.unavailable or "No NVIDIA GPU is visible: check CUDA_VISIBLE_DEVICES."
            _try_nvml(pynvml.nvmlShutdown)

    @property
    def hardware(self) -> str | None:
        names = Counter(device.name for device in self._in_use())
        return ", ".join(f"{count} x {name}" for name, count in names.items()) or None

    def read(self) -> list[Reading]:
        """A figure that the device or the driver does not give is left out."""
        readings = []
        for device, others in self._in_use().items():
            memory = _memory(device.handle)
            rates = _try_nvml(pynvml.nvmlDeviceGetUtilizationRates, device.handle)
            values = {
                "gpu_memory_used_bytes": memory and memory.used,
                "gpu_memory_capacity_bytes": memory and memory.total,
                "gpu_memory_others_bytes": others,
                "gpu_allocator_peak_bytes": _allocator_peak(device.ordinal, self._reset_peak)
                if self._owner == os.getpid()
                else None,
                "gpu_utilization": rates and rates.gpu / 100,
                "gpu_throttle_reasons": _try_nvml(pynvml.nvmlDeviceGetCurrentClocksEventReasons, device.card),
            }
            readings += [
                Reading(name, device.series, float(v)) for name, v in values.items() if v is not None
            ]
        return readings

    def close(self) -> None:
        if self._devices:
            self._devices = []
            _try_nvml(pynvml.nvmlShutdown)

    def _in_use(self) -> dict[_Device, int | None]:
        """The GPUs that the engine is seen on, or else all, each with other processes' memory."""
        everywhere: dict[_Device, int | None] = {}
        used = set()
        for device in self._devices:
            processes = _try_nvml(pynvml.nvmlDeviceGetComputeRunningProcesses, device.handle) or []
            if self._owner is None:
                ours = sorted(processes, key=lambda process: process.usedGpuMemory or 0)[-1:]
            elif ours := [process for process in processes if _descends(process.pid, self._owner)]:
                used.add(device)
            sizes = [process.usedGpuMemory for process in processes if process not in ours]
            # In a container NVML gives the host's process ids, and then ours cannot be told from the rest.
            everywhere[device] = sum(sizes) if ours and None not in sizes else None
        return {device: others for device, others in everywhere.items() if device in used or not used}


def _try_nvml(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def _memory(handle: Any) -> Any:
    """Version 2 leaves the driver's reserved memory out of `used`. Old drivers lack it."""
    query = pynvml.nvmlDeviceGetMemoryInfo
    return _try_nvml(query, handle, pynvml.nvmlMemory_v2) or _try_nvml(query, handle)


def _mig_slices(card: Any) -> list[Any]:
    """Empty unless MIG is on. In a container, only the slices that it was given."""
    mode = _try_nvml(pynvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    places = range(_try_nvml(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    handles = (_try_nvml(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places)
    return [handle for handle in handles if handle is not None]


def _visible_devices() -> list[_Device]:
    """In CUDA's order. NVML ignores CUDA_VISIBLE_DEVICES, and CUDA stops at the first entry that is wrong."""
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    uuids = [pynvml.nvmlDeviceGetUUID(card) for card in cards]
    devices: list[_Device] = []
    for entry in _entries(uuids):
        if entry.startswith("MIG-"):
            handle = _try_nvml(pynvml.nvmlDeviceGetHandleByUUID, entry)
            card = handle and _try_nvml(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
        else:
            matches = [
                card
                for index, (card, uuid) in enumerate(zip(cards, uuids, strict=True))
                if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
            ]
            handle = card = matches[0] if len(matches) == 1 else None
        if card is None:
            break
        for own in (handle is card and _mig_slices(card)) or [handle]:
            mig = "" if own is card else f":{pynvml.nvmlDeviceGetUUID(own)}"
            series = f"{pynvml.nvmlDeviceGetIndex(card)}{mig}"
            devices.append(_Device(len(devices), series, pynvml.nvmlDeviceGetName(card), own, card))
    return devices


def _entries(uuids: list[str]) -> list[str]:
    # CUDA numbers unlike cards fastest first and NVML by bus, so torch's UUIDs are best where it has them.
    if cuda := _running_cuda():
        with suppress(RuntimeError, AttributeError):
            seen = [f"GPU-{cuda.get_device_properties(index).uuid}" for index in range(cuda.device_count())]
            if set(seen) <= set(uuids) and "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
                return seen
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return uuids if listed is None else [entry.strip() for entry in listed.split(",")]


def _running_cuda() -> Any:
    """torch.cuda if the engine has started it. Starting it here would cost memory on the GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _allocator_peak(ordinal: int, reset: bool) -> int | None:
    cuda = _running_cuda()
    if cuda is None:
        return None
    try:
        peak: int = cuda.max_memory_allocated(ordinal)
        if reset:
            cuda.reset_peak_memory_stats(ordinal)
    except RuntimeError:
        return None
    return peak or None  # 0 is a GPU that this process does not use


def _descends(pid: int, ancestor: int) -> bool:
    while pid > 1 and pid != ancestor:
        try:
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        except (OSError, IndexError, ValueError):
            return False
    return pid == ancestor

"""NVML and CUDA are fakes here."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
from opentelemetry.sdk.resources import Resource

from taillens_probe import Probe
from taillens_probe.gpu import GpuSampler
from taillens_probe.pull import Gauges
from taillens_probe.records import Reading, Sample
from taillens_probe.spans import REQUEST_SPAN, Encoder
from tests.probe.recording import answer, eventually, read

STRANGER = 2**22 + 1  # above any real process id
RESERVED = 5  # by the driver


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def process(pid, size):
    return SimpleNamespace(pid=pid, usedGpuMemory=size)


@pytest.fixture
def cards(monkeypatch):
    cards = [
        SimpleNamespace(index=index, uuid=f"GPU-{uuid}", used=100 * (index + 1), processes=[])
        for index, uuid in enumerate(["aa11", "aa22", "bb33"])
    ]
    piece = SimpleNamespace(used=7, processes=[], uuid="MIG-cc")
    fakes = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetHandleByUUID": lambda uuid: piece if uuid == "MIG-cc" else unsupported(),
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda _: cards[1],
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetIndex": lambda card: card.index,
        "DeviceGetName": lambda _: "NVIDIA Fake",
        "DeviceGetMemoryInfo": lambda card, version=None: SimpleNamespace(
            used=card.used + (0 if version else RESERVED), total=1000
        ),
        "DeviceGetMigMode": unsupported,
        "DeviceGetMaxMigDeviceCount": lambda _: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda _, index: piece if index == 2 else unsupported(),
        "DeviceGetUtilizationRates": lambda card: unsupported() if card is piece else SimpleNamespace(gpu=85),
        "DeviceGetCurrentClocksEventReasons": lambda _: 4,
        "DeviceGetComputeRunningProcesses": lambda card: card.processes,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    return cards


@pytest.fixture
def cuda(cards, monkeypatch):
    """One device, which is NVML's third. Its events take 2.5 ms once `done` is set."""

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            cuda.recorded += 1

        def query(self):
            cuda.queried += 1
            return cuda.done

        def elapsed_time(self, end):
            assert cuda.done
            return 2.5

    cuda = SimpleNamespace(Event=Event, recorded=0, queried=0, done=False, peak=50)
    cuda.is_initialized = cuda.is_available = lambda: True
    cuda.device_count = lambda: 1
    cuda.get_device_properties = lambda _: SimpleNamespace(uuid="bb33")
    cuda.max_memory_allocated = lambda ordinal: {0: cuda.peak}[ordinal]
    cuda.reset_peak_memory_stats = lambda _: setattr(cuda, "peak", 50)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return cuda


def values(sampler, name):
    return {reading.series: reading.value for reading in sampler.read() if reading.name == f"gpu_{name}"}


def test_without_a_gpu_it_says_so_and_invents_nothing(monkeypatch, file, caplog):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    with Probe(file=file) as probe:
        answer(probe, "a")
    recording = read(file)
    assert "No NVIDIA GPU was found" in caplog.text
    assert not [name for name in recording.samples if "gpu" in name]
    assert "taillens.condition.hardware" not in recording.resource


@pytest.mark.skipif(sys.platform != "linux", reason="it is read from /proc")
def test_without_a_gpu_the_process_s_memory_is_recorded(monkeypatch, file):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    with Probe(file=file) as probe:
        answer(probe, "a")
    [recorded] = [name for name in read(file).samples if "memory" in name]
    assert recorded.endswith("process_memory_bytes")


@pytest.mark.parametrize(
    ("visible", "used"),
    [
        (None, {"0": 100, "1": 200, "2": 300}),
        ("2, 0", {"2": 300, "0": 100}),
        ("GPU-aa2", {"1": 200}),
        ("1,7,0", {"1": 200}),
        ("MIG-cc", {"1:MIG-cc": 7}),
        ("GPU-aa", {}),
        ("MIG-dd", {}),
        ("-1", {}),
        ("", {}),
    ],
)
def test_only_visible_devices_are_read(cards, monkeypatch, visible, used):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sampler = GpuSampler()
    assert values(sampler, "memory_used_bytes") == used
    assert (sampler.unavailable is None) == bool(used)


def test_a_mig_slice_is_found_without_the_variable(cards, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda card: [int(card is cards[1]), 0])
    assert values(GpuSampler(), "memory_used_bytes") == {"0": 100, "1:MIG-cc": 7, "2": 300}


def test_an_old_driver_gives_memory_with_its_own_share(cards, monkeypatch):
    query = pynvml.nvmlDeviceGetMemoryInfo
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetMemoryInfo",
        lambda card, version=None: unsupported() if version else query(card),
    )
    assert values(GpuSampler(), "memory_used_bytes")["0"] == 100 + RESERVED


def test_a_figure_that_the_device_lacks_is_left_out(cards, monkeypatch):
    assert values(GpuSampler(), "utilization")["0"] == 0.85
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-cc")
    assert {reading.name: reading.value for reading in GpuSampler().read()} == {
        "gpu_memory_used_bytes": 7,
        "gpu_memory_capacity_bytes": 1000,
        "gpu_throttle_reasons": 4,
    }


def test_the_engines_workers_are_not_other_processes(cards):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as worker:
        cards[0].processes = [process(os.getpid(), 10), process(STRANGER, 60)]
        cards[1].processes = [process(worker.pid, 30)]
        cards[2].processes = [process(STRANGER, 5)]
        sampler = GpuSampler(owner=os.getpid())
        others, hardware = values(sampler, "memory_others_bytes"), sampler.hardware
        worker.communicate(b"\n")
    assert (others, hardware) == ({"0": 60, "1": 0}, "2 x NVIDIA Fake")


def test_in_a_container_the_others_share_is_unknown(cards):
    cards[0].processes = [process(STRANGER, 60)]
    sampler = GpuSampler(owner=os.getpid())
    assert values(sampler, "memory_others_bytes") == {}
    assert len(values(sampler, "memory_used_bytes")) == 3


def test_beside_an_engine_the_largest_process_is_taken_for_it(cards):
    cards[0].processes = [process(1, 6), process(2, 80), process(3, 1)]
    cards[1].processes = [process(1, None), process(2, 80)]
    assert values(GpuSampler(), "memory_others_bytes") == {"0": 7}


def test_a_spike_between_samples_is_kept_once_and_on_the_right_card(cuda):
    sampler = GpuSampler(owner=os.getpid(), reset_peak=True)
    cuda.peak = 900
    assert [values(sampler, "allocator_peak_bytes") for _ in range(2)] == [{"2": 900}, {"2": 50}]


@pytest.mark.parametrize(("asked", "left"), [({}, 900), ({"reset_peak": True}, 50)])
def test_the_hosts_peak_is_reset_only_if_that_is_asked_for(cuda, file, asked, left):
    cuda.peak, reads, read_peak = 900, [], cuda.max_memory_allocated
    cuda.max_memory_allocated = lambda ordinal: reads.append(ordinal) or read_peak(ordinal)
    with Probe(file=file, interval_s=0.01, **asked):
        eventually(lambda: reads)
    assert cuda.peak == left


def test_a_scrape_sees_a_spike_for_a_minute():
    gauges, encoder = Gauges(), Encoder(Resource({}), None, REQUEST_SPAN)
    shown = []
    for second, peak in [(0, 900), (30, 50), (61, 40)]:
        gauges.update(
            encoder.metrics([Sample(second * 10**9, [Reading("gpu_allocator_peak_bytes", "2", peak)])])
        )
        shown.append(gauges.text().decode().splitlines()[-1])
    assert shown == [f'taillens_gpu_allocator_peak_bytes{{gpu="2"}} {peak}.0' for peak in (900, 900, 50)]


@pytest.mark.parametrize(("finishes", "gpu_ns"), [(True, 2_500_000), (False, None)])
def test_step_time_is_read_later_and_never_waited_for(cuda, file, finishes, gpu_ns):
    with Probe(file=file, cuda_events=True, interval_s=0.01) as probe:
        answer(probe, "a")
        eventually(lambda: cuda.queried > 1)
        cuda.done = finishes
    (step,) = read(file).steps
    assert (cuda.recorded, step.get("gpu")) == (2, gpu_ns)


def test_on_gpu_leaves_the_hosts_work_outside_the_events(cuda, file):
    cuda.done = True
    with Probe(file=file, cuda_events=True) as probe:
        step = probe.begin_step({"a": 1})
        before = cuda.recorded
        with probe.on_gpu(step):
            assert cuda.recorded == before + 1
        probe.end_step(step, {"a": 1})
        assert cuda.recorded == before + 2
    assert [step["gpu"] for step in read(file).steps] == [2_500_000]

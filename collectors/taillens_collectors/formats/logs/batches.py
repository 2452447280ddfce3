"""vLLM's statistics lines and SGLang's batch lines, as the gauges and counters that a scrape would give."""

import re
from collections import defaultdict
from zlib import crc32

from taillens_collectors.core.records import Sample
from taillens_collectors.core.sink import Sink
from taillens_collectors.formats.logs.lines import Line
from taillens_data.tables import Signal

_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
_FIELD = re.compile(rf"([#A-Za-z][\w ()/-]{{0,40}}): {_NUMBER}(?=[ ,%.\n])")
_VLLM_GAUGES = {
    "Running": (Signal.RUNNING, 1),
    "Waiting": (Signal.WAITING, 1),
    "Pending": (Signal.WAITING, 1),
    "GPU KV cache usage": (Signal.KV_USAGE, 100),
    "Prefix cache hit rate": (Signal.PREFIX_HIT_RATE, 100),
}
# A hybrid model has several pools, and the fullest holds requests back.
_SGLANG_POOLS = ("token usage", "full token usage", "swa token usage", "mamba usage")
_SGLANG_SAMPLE_S = 5  # SGLang writes many lines a second, but stamps them only to the second
_SGLANG_PREFILL_S = 60  # after this long with only prefill lines, a sample is written anyway
_BUSY_REQUESTS = 4  # with this many running, the engine is seldom idle before the next line
_VLLM_INTERVAL_S = 10.0  # vLLM's default time between two lines, used until the log shows another
DECODE_LOG_INTERVAL = 40  # SGLang's default: the decode steps between two lines


class Scheduler:
    """What one replica's lines have said so far."""

    def __init__(self, labels: str, sink: Sink) -> None:
        self._labels, self._sink, self._series = labels, sink, ""
        self._gauges: dict[Signal, float] = {}
        self._counters = defaultdict[Signal, float](float)
        self._written: set[Signal] = set()
        self._time_ns = self._written_ns = 0
        self._interval_s = _VLLM_INTERVAL_S
        self._idle = True  # whether the engine may have had no work since the last line
        self._decoding = 0.0  # the requests in SGLang's last decode batch
        self._worker = ""  # the rank that writes SGLang's batch lines
        self._unwritten = False

    def statistics(self, line: Line) -> None:
        """vLLM's rates cover the time since its last line. It writes no line while it is idle."""
        fields, last_ns = _fields(line), self._time_ns
        if not self._begin(line, {"Running", "GPU KV cache usage"} <= fields.keys()):
            return
        seconds = abs(self._time_ns - last_ns) / 1e9 if last_ns else 0
        self._interval_s = self._interval_s if self._idle else seconds
        prompt, output = (fields.get(f"Avg {kind} throughput", 0) for kind in ("prompt", "generation"))
        self._idle = not prompt and not output
        self._counters[Signal.COMPUTED_TOKENS] += prompt * min(seconds, self._interval_s)
        self._counters[Signal.OUTPUT_TOKENS] += output * min(seconds, self._interval_s)
        if "Preemptions" in fields:
            self._counters[Signal.PREEMPTIONS] += fields["Preemptions"]
        self._gauges = {
            to: fields[name] / whole for name, (to, whole) in _VLLM_GAUGES.items() if name in fields
        }
        self.write()

    def batch(self, line: Line, steps: int) -> None:
        """A decode line covers `steps` steps. Its token rate times them better than the line's stamp does."""
        if re.search(r"\bPP[1-9]", line.prefix):  # each stage of a pipeline reports the same batches
            return
        fields = _fields(line)
        if not self._begin(line, {"#running-req", "#queue-req"} <= fields.keys()):
            return
        running, self._worker = fields["#running-req"], _worker(line)
        self._counters[Signal.COMPUTED_TOKENS] += fields.get("#new-token", 0)
        if rate := fields.get("gen throughput (token/s)"):
            if not self._idle:
                batch = (self._decoding + running) / 2
                tokens = steps * batch * fields.get("accept len", 1)
                self._counters[Signal.ITL_COUNT] += tokens
                self._counters[Signal.ITL_SUM] += tokens * batch / rate
            # A decode pool, or a log that was filtered, has no prefill lines to show that it was idle.
            unknown = not self._counters[Signal.COMPUTED_TOKENS] and not fields["#queue-req"]
            self._idle, self._decoding = unknown and running < _BUSY_REQUESTS, running
        elif not running:
            self._idle = True
        usage = max(fields.get(pool, 0) for pool in _SGLANG_POOLS)
        self._gauges = {Signal.RUNNING: running, Signal.WAITING: fields["#queue-req"], Signal.KV_USAGE: usage}
        # A sample waits for a decode line, to hold both the prompts and the steps that they slowed.
        wait_s = _SGLANG_SAMPLE_S if rate or self._idle else _SGLANG_PREFILL_S
        if abs(self._time_ns - self._written_ns) >= wait_s * 10**9:
            self.write()

    def retraction(self, line: Line) -> None:
        """Every tensor-parallel rank may report a retraction, so only one rank's lines count."""
        if self._series and _worker(line) == self._worker:
            self._counters[Signal.PREEMPTIONS] += _fields(line).get("#retracted_reqs", 1)
            self._time_ns, self._unwritten = line.time_ns or self._time_ns, True

    def preemption(self, line: Line) -> None:
        """vLLM V0 logs only every fiftieth preemption, with the total so far."""
        total = re.search(r"total_(?:num_)?cumulative_preemption\w*=(\d{1,9})", line.message)
        self._counters[Signal.PREEMPTIONS] = (
            int(total[1]) if total else self._counters[Signal.PREEMPTIONS] + 1
        )

    def event(self, signal: Signal, line: Line) -> None:
        """Events during start-up are ignored. Times are cut to the second, so the ranks' reports merge."""
        if self._gauges:
            time_ns = (line.time_ns or self._time_ns) // 10**9 * 10**9
            self._sink.add_sample(Sample(None, signal, self._series, time_ns, None, 1))
        elif signal is Signal.OUT_OF_MEMORY:
            self._sink.note("the engine ran out of GPU memory before it served a request.")

    def restart(self) -> None:
        self.write()
        self._counters, self._gauges, self._idle = (
            defaultdict(float, dict.fromkeys(self._counters, 0)),
            {},
            True,
        )

    def write(self) -> None:
        if not self._unwritten or self._time_ns == self._written_ns:
            return
        if self._written_ns:  # a counter that is new was 0 until now
            for signal in sorted(self._counters.keys() - self._written):
                self._sink.add_sample(Sample(None, signal, self._series, self._written_ns, None, 0))
        for signal, value in (self._gauges | self._counters).items():
            self._sink.add_sample(Sample(None, signal, self._series, self._time_ns, None, value))
        self._written, self._written_ns, self._unwritten = set(self._counters), self._time_ns, False

    def _begin(self, line: Line, is_whole: bool) -> bool:
        if line.time_ns is None or not is_whole:
            what = (
                "line that is cut off" if line.time_ns else "line without a date, which `docker logs -t` adds"
            )
            self._sink.skip(what, f"line {line.number}")
            return False
        if line.time_ns < self._time_ns - _SGLANG_SAMPLE_S * 1e9:
            self._sink.note("its times go backwards; give each engine's log by itself, oldest line first.")
        # Counters run from the first line, so another file of the same name must be another series.
        first = f"{line.time_ns} {line.message.strip()}"
        self._series = self._series or f"{self._labels},started={crc32(first.encode(errors='replace')):08x}"
        self._time_ns, self._unwritten = line.time_ns, True
        return True


def _fields(line: Line) -> dict[str, float]:
    return {name.strip(): float(value) for name, value in _FIELD.findall(f"{line.message}\n")}


def _worker(line: Line) -> str:
    return "".join(re.findall(r"\b[TP]P\d+", line.prefix))

"""The built-in loads, sized for the `tiny` model on one CPU core."""

from dataclasses import dataclass, replace

from taillens_probe.engine.settings import Settings, SetupError
from taillens_probe.lab.load import Lengths, Planned, Stream


@dataclass(frozen=True)
class Scenario:
    about: str
    streams: tuple[Stream, ...]
    settings: Settings

    def plan(self, seed: int, duration_s: float) -> list[Planned]:
        planned = [request for stream in self.streams for request in stream.plan(seed, duration_s)]
        return sorted(planned, key=lambda request: request.at_s)


CHAT = Stream("chat", 12, prompt=Lengths(28, 8, 80), output=Lengths(12, 4, 28))
DOCUMENTS = Stream("document", 0.25, Lengths(2000, 1600, 2600), Lengths(4, 2, 6), offline=True, paced=True)
ESSAYS = Stream("essay", 0.25, CHAT.prompt, Lengths(200, 160, 260), offline=True, paced=True)
REPORTS = Stream("report", 4.5, Lengths(56, 40, 80), Lengths(56, 40, 72))
QUESTIONS = Stream("question", 7, CHAT.prompt, CHAT.output, shared_prefix=320)

SCENARIOS = {
    "healthy": Scenario("short chats", (CHAT,), Settings()),
    "mixed": Scenario("the chats, and a long document every 4 s", (CHAT, DOCUMENTS), Settings()),
    "long-outputs": Scenario("the chats, and a long answer every 4 s", (CHAT, ESSAYS), Settings()),
    "batch-window": Scenario(
        "a third of the chats, waiting up to 1 s for a static batch to fill",
        (replace(CHAT, rate=4),),
        Settings(policy="static", max_wait_ms=1000),
    ),
    "slot-limit": Scenario("the chats, one at a time", (CHAT,), Settings(max_num_seqs=1)),
    "kv-roomy": Scenario("requests of about 110 tokens", (REPORTS,), Settings()),
    "kv-pressure": Scenario(
        "the same, with 160 tokens of KV cache", (REPORTS,), Settings(kv_cache_tokens=160)
    ),
    "prefix-hit": Scenario("questions behind one 320-token prefix", (QUESTIONS,), Settings()),
    "prefix-miss": Scenario(
        "the same, with 8 fresh tokens in front", (replace(QUESTIONS, fresh_tokens=8),), Settings()
    ),
}


def find_scenario(name: str) -> Scenario:
    if name not in SCENARIOS:
        raise SetupError(f"There is no scenario {name!r}: use one of {', '.join(SCENARIOS)}.")
    return SCENARIOS[name]

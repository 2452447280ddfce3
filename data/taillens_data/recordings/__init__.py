"""Real recordings and emulated runs, for the demo. README.md in this folder says where they came from."""

from pathlib import Path

FOLDER = Path(__file__).parent

# The demo opens on the first.
DESCRIPTIONS = {
    "mixed-8192": "Chat, plus 14 documents of 10,000 to 22,000 tokens.",
    "healthy-a": "Chat at 30 requests/s, with nothing wrong.",
    "slot-limit": "Chat, with the engine capped at 13 sequences.",
    "kv-pressure": "Long prompts and answers, with only 22,400 tokens of KV cache.",
    "shared-gpu": "Chat, while a second process uses the GPU for 10 s.",
    "engine-stall": "Chat, with the engine core paused for 1.2 s and 0.9 s.",
    "cpu-static-batches": "The torch engine on a CPU, with every step recorded: chat and four documents.",
    "emulated-fleet": "Emulated, with no GPU: two replicas, one slow for 80 s, and a tenant's documents.",
    "emulated-load-test": "Emulated, with no GPU: a load tester's file of 72 users, on 20 slots.",
    "emulated-pools": "Emulated, with no GPU: one prefill replica for three that decode.",
}

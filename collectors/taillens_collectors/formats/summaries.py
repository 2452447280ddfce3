"""Files that are recognised only to say what to give instead."""

import re

from taillens_collectors.formats.json_stream import Json

_AIPERF = "is an AIPerf or GenAI-Perf summary; give the profile_export.jsonl that AIPerf writes beside it"
_TABLE = "is a table of summary figures, which cannot be taken apart; give the file with a row per request"
_SUMMARY_HEADER = re.compile(r"\s*\"?Metric\"?[\s,;]")


def why_not_json(record: Json) -> str | None:
    metrics = record.get("records", record)
    latency = metrics.get("request_latency") if isinstance(metrics, dict) else None
    if isinstance(latency, dict) and "avg" in latency:
        return _AIPERF
    if any(key.startswith("results_end_to_end_latency_s") for key in record):
        return "is LLMPerf's summary; give the *_individual_responses.json that it writes beside it"
    if "experiments" in record and "version" in record:
        return "is a Perf Analyzer export, which has no token counts; benchmark with AIPerf instead"
    if "id" in record and ("timestamps" in record or "model_version" in record):
        return "is a Triton trace, which has no tokens, prefill or decode; export the LLM backend's own spans"
    return None


def why_not_text(head: str) -> str | None:
    if "Serving Benchmark Result" in head:
        return (
            "is a benchmark's printed summary; run it with --save-result --save-detailed and give that file"
        )
    if _SUMMARY_HEADER.match(head):
        return _AIPERF if "Request Latency" in head else _TABLE
    return None

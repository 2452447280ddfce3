"""What a user asks of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from enum import StrEnum

from taillens_data.errors import InputError
from taillens_data.window import Window
from taillens_diagnosis.core.slo import Metric, Slo

EXPORT_DELAY_NS = 5 * 10**9  # the OpenTelemetry SDK's default


class Lengths(StrEnum):
    SHORT = "short"  # in both prompt and output
    LONG_PROMPT = "long-prompt"
    LONG_OUTPUT = "long-output"


@dataclass(frozen=True)
class AnalysisOptions:
    metric: Metric = Metric.E2E
    percentile: float = 99.0
    slo: Slo | None = None
    window: Window = field(default_factory=Window)
    length_class: Lengths | None = None
    group_by: str | None = None  # an attribute; by default the tenant's, if there is one
    warmup_s: float = 0.0  # left out, from the window's first arrival on
    # Token counts above which a request is long. By default they follow from each replica's traffic.
    long_prompt_tokens: int | None = None
    long_output_tokens: int | None = None
    usual_cached_tokens: float = 0.0  # per request, in another run: what the prefix cache used to hold
    settings: Mapping[str, str] = field(default_factory=dict)  # of the engine, as the user states them
    now_ns: int | None = None  # set for a live source, whose newest requests are provisional
    sample_rate: float | None = None  # the share of the requests that have a span, as the user states it
    zone: tzinfo | None = None  # in which days begin, if not UTC; a stored partition's options have none
    any_metric: bool = False  # the user chose no metric, so the finding weighs all three
    sampled: bool = False  # the spans were found to be a sample
    predicts: bool = True  # otherwise there are no remedies, and nothing to predict with
    brief: bool = False  # only the figures, the finding and the incidents, as a comparison needs

    @property
    def is_sample(self) -> bool:
        return self.sampled or (self.sample_rate or 1) < 1

    @property
    def attributes(self) -> tuple[str, ...]:
        """Those that selecting requests, grouping them and judging them against the SLO read."""
        others = self.group_by, self.slo.by if self.slo and self.slo.class_limits_ms else None
        return tuple(sorted({*dict(self.window.where), *filter(None, others)}))

    def for_fit(self) -> "AnalysisOptions":
        """Only what shapes the ledger of any window."""
        return AnalysisOptions(
            long_prompt_tokens=self.long_prompt_tokens,
            long_output_tokens=self.long_output_tokens,
            settings=self.settings,
            sampled=self.is_sample,
        )

    def __post_init__(self) -> None:
        if not 1 <= self.percentile < 100:
            raise InputError(
                f"The percentile must be at least 1 and below 100, such as 99, not {self.percentile:g}."
            )
        if self.sample_rate is not None and not 0 < self.sample_rate <= 1:
            raise InputError(
                f"The sample rate is a share above 0 and up to 1, such as 0.1, not {self.sample_rate:g}."
            )
        if not self.warmup_s >= 0:
            raise InputError(f"The warm-up must be zero or more seconds, not {self.warmup_s:g}.")
        for tokens in (self.long_prompt_tokens, self.long_output_tokens):
            if tokens is not None and not 1 <= tokens < 2**31:
                raise InputError(f"A long request has from 1 to {2**31 - 1:,} tokens, not {tokens}.")

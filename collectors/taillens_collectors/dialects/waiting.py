"""What is stored of a span while it waits for the rest of its trace."""

from collections.abc import Iterable, Iterator

import msgspec

from taillens_collectors.core.spans import THRESHOLD, Attributes, Event, Span
from taillens_collectors.dialects import phases, sglang
from taillens_data.privacy.rows import Filter
from taillens_data.privacy.text import as_id, is_identifier, pseudonym


def without_text(spans: Iterable[Span], privacy: Filter) -> Iterator[Span]:
    """Each gives the same rows as before, once those have passed the filter too."""
    given: Attributes = {}
    resource: Attributes = {}
    for span in spans:
        if span.resource is not given:  # spans that came together share theirs
            given, resource = span.resource, privacy.attributes(span.resource)
        threshold = THRESHOLD.search(span.trace_state)
        yield msgspec.structs.replace(
            span,
            name=_name(span),
            attributes=privacy.attributes(_with_outcome(span)),
            resource=resource,
            scope=as_id(span.scope),
            trace_state=f"ot={threshold[1]}" if threshold else "",
            events=tuple(
                Event(event.name, event.time_ns, privacy.attributes(event.attributes))
                for event in span.events
                if event.name.isascii() and is_identifier(event.name)  # the others are lines of a log
            ),
        )


def _with_outcome(span: Span) -> Attributes:
    """SGLang says in a sentence why it ended a request, and the sentence will be dropped."""
    values = span.attributes
    if not (span.error and "thread_label" in values and "reason" in values):
        return values
    outcome = sglang.outcome_of_abort(values.get("status_code"), str(values["reason"]))
    return values | {"status_code": outcome.value}


def _name(span: Span) -> str:
    """A name may hold a path or a prompt. Dialects read some, and ask of the rest only if two are equal."""
    if is_identifier(span.name) or phases.phase_of(span):
        return span.name
    root = sglang.ROOT.match(span.name)
    return root[0] if root else pseudonym(span.name)

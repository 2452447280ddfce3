"""How each row of a table ended. A table may say so in several columns, and any one can tell of a failure."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import AmbiguityError
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import outcome_of, words
from taillens_collectors.tabular.columns import Column, recognised
from taillens_collectors.tabular.table import Table, by_spelling, known, mask
from taillens_data.tables import Outcome

# The outcome and its reason. The reason is kept only if it is one word: an error's text may quote the prompt.
Ending = tuple[Outcome, str | None]

_FIELDS = ("status", "error")
_FLAGS = ("success", "succeeded", "ok")  # columns in which 0 means no
_NO = frozenset(["false", "no", "0", "f", "n"])
_NO_ERROR = _NO | {"[]", "{}", "ok", "success", "200"}
_YES = frozenset(
    """true yes t y 1 ok success successful succeeded completed complete done finished pass passed unset
    status_code_ok status_code_unset""".split()  # noqa: SIM905
)
_STOPS = frozenset(
    """stop length eos eos_token stop_sequence end_turn max_tokens tool_calls tool_use function_call
    content_filter""".split()  # noqa: SIM905
)
_MAX_EXAMPLES = 3
_MAX_CHOICES = 20


def outcome_columns(table: Table, columns: Mapping[str, Column], sink: Sink) -> dict[str, str]:
    """Each column that tells of outcomes, with its field. If the user named one, no other is used."""
    found = {column.name: field for field, column in columns.items() if field in _FIELDS}
    if sink.options.columns.keys().isdisjoint(_FIELDS):
        taken = {column.name for column in columns.values()}
        for name in table.columns:
            if name not in taken and (match := recognised(name)) and match[0] in _FIELDS:
                found[name] = match[0]
    return found


def endings(table: Table, columns: Mapping[str, str], sink: Sink) -> tuple[pa.Array, pa.Array]:
    """Each row's outcome and reason."""
    outcomes, reasons = pa.repeat(Outcome.COMPLETED.value, len(table)), pa.nulls(len(table), pa.string())
    for name, field in columns.items():
        cells = by_spelling(table.given(name), _word, pa.string())
        meanings = _meanings(cells, name, field, sink)
        places = pc.index_in(cells, pa.array(list(meanings), pa.string()))
        outcome, reason = (
            pa.array([each[part] for each in meanings.values()], pa.string()).take(places) for part in (0, 1)
        )
        completed = mask(pc.equal(outcomes, Outcome.COMPLETED.value))
        undecided = completed | mask(pc.equal(outcomes, Outcome.FAILED.value))
        fails = undecided & mask(pc.not_equal(outcome, Outcome.COMPLETED.value))
        outcomes = pc.if_else(fails, outcome, outcomes)
        reasons = pc.if_else(known(reason) & (fails | (completed & ~known(reasons))), reason, reasons)
    return outcomes, reasons


def _word(cell: str) -> str:
    return cell[:64].lower().removesuffix(".0").rstrip(".!")


def _meanings(cells: pa.Array, name: str, field: str, sink: Sink) -> dict[str, Ending]:
    """What each word of a column means. Asks if the unknown words outnumber those known to mean success."""
    counts = Counter(
        {each["values"]: each["counts"] for each in cells.drop_null().value_counts().to_pylist()}
    )
    stated = set(map(_word, sink.options.success)) & counts.keys()
    is_flag = "".join(words(name)) in _FLAGS or "1" in stated
    meanings: dict[str, Ending] = dict.fromkeys(stated, (Outcome.COMPLETED, None))
    unknown, good = Counter[str](), 0
    for word in counts.keys() - stated:
        outcome, reason, is_known = _error(word) if field == "error" else _status(word, is_flag)
        meanings[word] = outcome, reason
        good += counts[word] * (outcome == Outcome.COMPLETED)
        unknown[word] = 0 if is_known else counts[word]
    examples = [word for word in sorted(unknown, key=lambda word: (-unknown[word], word)) if unknown[word]]
    if unknown.total() > good and not sink.options.success:
        question = f"{sink.name}: which value in column {name!r} means that a request succeeded?"
        raise AmbiguityError(question, "success", examples[:_MAX_CHOICES])
    if examples:
        reasons = [reason for word in examples if (reason := meanings[word][1])][:_MAX_EXAMPLES]
        sink.note(
            f"statuses in column {name!r} that are not known to mean success count as failures"
            + (f" ({', '.join(map(repr, reasons))})" if reasons else "")
            + "; if one does, give --success STATUS."
        )
    elif field == "error" and counts.total() == len(cells) and not good and not stated:
        sink.note(f"every row has an error in column {name!r}; if a value means none, give --success VALUE.")
    return meanings


def _error(word: str) -> tuple[Outcome, str | None, bool]:
    if word in _NO_ERROR:
        return Outcome.COMPLETED, None, True
    return outcome_of(word, error=True), word if word.isdigit() and len(word) == 3 else None, True


@lru_cache(maxsize=256)
def _status(word: str, is_flag: bool) -> tuple[Outcome, str | None, bool]:
    """The outcome, its reason, and whether the word is known."""
    code = word.partition(" ")[0]
    if code.isdigit() and not is_flag:  # HTTP's, or an exit status
        good = code == "0" or (len(code) == 3 and code[0] == "2")
        return outcome_of(code, not good), None if good else code[:32], good or len(code) == 3
    if word in _YES or word in _STOPS:
        return Outcome.COMPLETED, word if word in _STOPS else None, True
    is_known = word in _NO or outcome_of(word) != Outcome.COMPLETED or "err" in word or "fail" in word
    return outcome_of(word, error=True), word if len(word) <= 32 and " " not in word else None, is_known

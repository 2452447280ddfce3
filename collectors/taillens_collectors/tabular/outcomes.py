"""How each row of a table ended. A table may say so in several columns, and any one can tell of a failure."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from taillens_collectors.core.options import AmbiguityError
from taillens_collectors.core.sink import Sink
from taillens_collectors.core.values import outcome_of
from taillens_collectors.tabular import numbers
from taillens_collectors.tabular.columns import Column, recognised
from taillens_collectors.tabular.table import TextTable, by_spelling, known
from taillens_data.joins.arrays import mask
from taillens_data.privacy.keys import words
from taillens_data.privacy.text import is_identifier
from taillens_data.tables import Outcome

_FIELDS = ("status", "error")
_NO = frozenset(["false", "no", "0", "f", "n"])
_YES = frozenset(["true", "yes", "1", "t", "y"])
_SUCCESS = "ok|okay|success|successful|succeeded|completed|complete|done|finished"
_FAILURE = "err|errors?|errored|fail|failed|failures?|exception|time ?out|timed ?out|aborted|cancell?ed"
_FAILURE += "|rejected|refused"
_DETAIL = "flag|occurred|count|type|kind|class|name|code|reason|message|msg|text|details?"
_SUBJECT = r"((has|had|is|was|request|req|response|resp|http|api|llm|call|final) )*"
# These are matched against lower-case words with single spaces.
_NO_FAILURE = rf"(no|not|without) ?({_FAILURE})|error free"
_MEANS_SUCCESS = re.compile(rf"{_SUCCESS}|{_NO_FAILURE}|pass|passed|(status code )?(ok|unset)")
_MEANS_FAILURE = re.compile(rf"({_FAILURE})\b|\bnot (ok|successful)|unsuccessful")
_SUCCESS_FLAG_NAME = re.compile(rf"{_SUBJECT}({_SUCCESS}|{_NO_FAILURE})( flag)?")
_ERROR_NAME = re.compile(rf"(\w+ )*({_FAILURE})( ({_DETAIL}))?")
_SETTING_NAME = re.compile(r"\b(on|if|ignore|allow|expect|expected|retry|raise|skip|max|log|no|not)\b")
_STATUS_NAME = re.compile(rf"{_SUBJECT}(status|state|result|outcome|code|(status|result|return) code)")
# Enough to tell that a column holds outcomes. The user is asked which of its words means success.
_FOREIGN_FAILURE = re.compile(
    "fehler|fehlgeschlagen|erreur|échec|fallido|fallo|falha|erro|errore|fout|błąd|ошибка|失败|错误|失敗|エラー|실패|오류"
)
_STOPS = frozenset(
    """stop length eos eos_token stop_sequence end_turn max_tokens tool_calls tool_use function_call
    content_filter""".split()  # noqa: SIM905
)
_NONE_OF_THEM = "none"  # as an answer. No cell holds it, since it counts as empty.
_MAX_ERRORS_PER_SUCCESS = 9  # with more, an error column probably has a word for "none"
_MAX_EXAMPLES = 3
_MAX_CHOICES = 20
_SAMPLE_ROWS = 1000


class _Meaning(NamedTuple):
    outcome: Outcome
    reason: str | None = None  # only if it is one word: an error's text may quote the prompt
    is_known: bool = True


def outcome_columns(table: TextTable, columns: Mapping[str, Column], sink: Sink) -> dict[str, str]:
    """Each column that tells of outcomes, with its field. If the user named one, no other is used."""
    found = {column.name: field for field, column in columns.items() if field in _FIELDS}
    if not sink.options.columns.keys().isdisjoint(_FIELDS):
        return found
    taken = {column.name for column in columns.values()}
    for name in (name for name in table.columns if name not in taken):
        if (match := recognised(name)) and match[0] in _FIELDS:
            found[name] = match[0]
        elif field := _judged(table, name):
            found[name] = field
            sink.note(
                f"column {name!r} was read as the outcome; if a value is no failure, give --success VALUE."
            )
    return found


def _judged(table: TextTable, name: str) -> str | None:
    """The field of a column with no known name: by its values, and a hint in its name."""
    spoken = " ".join(words(name))
    is_error = _ERROR_NAME.fullmatch(spoken) and not _SETTING_NAME.search(spoken)
    if not is_error and len(pc.unique(table.given(name)[:_SAMPLE_ROWS])) > _MAX_CHOICES:
        return None
    counts = _counted(_words_of(table, name))
    if not counts:
        return None
    if is_error:
        return "error" if _are_errors(counts, spoken) else None
    if counts.keys() <= _YES | _NO:
        return "status" if _SUCCESS_FLAG_NAME.fullmatch(spoken) else None
    if _STATUS_NAME.fullmatch(spoken):
        return (
            "status" if 2 * sum(counts[w] for w in counts if _status(w).is_known) > counts.total() else None
        )
    if 1 < len(counts) <= _MAX_CHOICES and any(map(_FOREIGN_FAILURE.fullmatch, counts)):
        return "status"
    # With no hint in the name, the values must leave no doubt.
    good = {word for word in counts if re.fullmatch(_SUCCESS, word)}
    bad = {word for word in counts if re.fullmatch(_FAILURE, word)}
    return "status" if good and bad and len(good | bad) == len(counts) else None


def _are_errors(counts: Counter[str], name: str) -> bool:
    """Flags, texts, codes or counts, as opposed to a timeout's setting or an estimate's error."""
    amounts = [word for word in counts if numbers.split(word)]
    if "time" in name:
        return not amounts or set(amounts) in ({"0"}, {"0", "1"})
    return all(word.removeprefix("-").isdigit() for word in amounts)


def endings(table: TextTable, columns: Mapping[str, str], sink: Sink) -> dict[str, pa.Array]:
    """Each row's outcome and reason."""
    outcomes, reasons = pa.repeat(Outcome.COMPLETED.value, len(table)), pa.nulls(len(table), pa.string())
    for name, field in columns.items():
        cells = _words_of(table, name)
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
    return {"outcome": outcomes, "finish_reason": reasons}


def _words_of(table: TextTable, name: str) -> pa.Array:
    return by_spelling(table.given(name), _word, pa.string())


def _word(cell: str) -> str:
    return cell[:64].lower().removesuffix(".0").rstrip(".!") or "."


def _counted(cells: pa.Array) -> Counter[str]:
    return Counter({each["values"]: each["counts"] for each in cells.drop_null().value_counts().to_pylist()})


def _meanings(cells: pa.Array, name: str, field: str, sink: Sink) -> dict[str, _Meaning]:
    """What each word of a column means. Asks if unknown words would make too many requests fail."""
    counts, spoken = _counted(cells), " ".join(words(name))
    stated = set(map(_word, sink.options.success)) & counts.keys()
    is_flag = bool(_SUCCESS_FLAG_NAME.fullmatch(spoken)) or "1" in stated
    meanings = {word: _error(word, spoken) if field == "error" else _status(word, is_flag) for word in counts}
    meanings |= dict.fromkeys(stated, _Meaning(Outcome.COMPLETED))
    unknown = sorted(
        (word for word in counts if not meanings[word].is_known), key=lambda word: (-counts[word], word)
    )
    good = sum(counts[word] for word in counts if meanings[word].outcome == Outcome.COMPLETED)
    allowed = _MAX_ERRORS_PER_SUCCESS * (good + cells.null_count) if field == "error" else good
    if sum(counts[word] for word in unknown) > allowed and not sink.options.success:
        question = f"{sink.name}: which value in column {name!r} means that a request succeeded?"
        raise AmbiguityError(question, "success", [*unknown[:_MAX_CHOICES], _NONE_OF_THEM])
    if unknown and field == "status":
        reasons = [word for word in unknown if meanings[word].reason and is_identifier(word)][:_MAX_EXAMPLES]
        sink.note(
            f"statuses in column {name!r} that are not known to mean success count as failures"
            + (f" ({', '.join(map(repr, reasons))})" if reasons else "")
            + "; if one does, give --success STATUS."
        )
    return meanings


def _error(word: str, column: str) -> _Meaning:
    """A flag's column may say how the request failed, as "cancelled" does."""
    if word in _YES:
        return _Meaning(outcome_of(column.rpartition(" ")[2], error=True))
    as_status = _status(word)
    if word in _NO or word in ("[]", "{}") or as_status.outcome == Outcome.COMPLETED:
        return _Meaning(Outcome.COMPLETED)
    code = word if word.isdigit() and len(word) == 3 else None
    return _Meaning(outcome_of(word, error=True), code, as_status.is_known)


def _status(word: str, is_flag: bool = False) -> _Meaning:
    code, spoken = word.partition(" ")[0], " ".join(words(word))
    if code.isdigit() and not is_flag:  # HTTP's, or an exit status
        good = code == "0" or (len(code) == 3 and code[0] == "2")
        return _Meaning(outcome_of(code, not good), None if good else code[:32], good or len(code) == 3)
    if word in _YES or word in _STOPS or _MEANS_SUCCESS.fullmatch(spoken):
        return _Meaning(Outcome.COMPLETED, word if word in _STOPS else None)
    is_negated = spoken.startswith(("no ", "without ")) or " no " in spoken  # as in "finished, no errors"
    is_known = word in _NO or word == "abort" or (bool(_MEANS_FAILURE.search(spoken)) and not is_negated)
    return _Meaning(
        outcome_of(word, error=True), word if len(word) <= 32 and " " not in word else None, is_known
    )

"""Filler text of a given length in tokens, without the model's tokenizer."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Self

from taillens_probe.lab.load import Planned

# Common, so each is one token in the usual vocabularies; and of one length, for those that spell them out.
WORDS = """
that with this from have they were been more when will what them than some time into only then such
like over even most made also many must back much your well down each just good very make work long
here both life same know last year come used take home hand high part fact head left away less form
look give case need face side
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Filler:
    tokens_a_word: float = 1.0
    added_tokens: int = 0  # by the server, such as a chat template's
    # New in every run, or a second run would find the first one's prompts in the server's cache.
    seed: int = field(default_factory=lambda: secrets.randbits(64))

    def text(self, request: Planned) -> str:
        own = replace(request, prompt_tokens=max(request.prompt_tokens - self.added_tokens, 1))
        return " ".join(WORDS[k] for k in own.scaled(1 / self.tokens_a_word).prompt(self.seed, len(WORDS)))

    def calibrated(self, tokens_by_words: dict[int, int]) -> Self:
        """From what the server counted for two prompts."""
        (few, few_tokens), (many, many_tokens) = sorted(tokens_by_words.items())
        if many_tokens <= few_tokens:
            return self
        slope = (many_tokens - few_tokens) / (many - few)
        return replace(self, tokens_a_word=slope, added_tokens=round(few_tokens - few * slope))

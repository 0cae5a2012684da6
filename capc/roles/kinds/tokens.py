"""A round of tokens: teachers that are language models vote on how a public text goes on."""

from collections.abc import Iterator, Sequence

import numpy as np

from capc.errors import InputError, Refused
from capc.mechanisms.tokens import PROMPT_VALUES, Tokens, TokenTeachers
from capc.net.consortium import Consortium, Policy, Task
from capc.roles.kinds.base import RoundKind, Teachers


class TokenRound(RoundKind[Tokens]):
    serves = Tokens
    has_labels = False

    def check(self, policy: Policy, queries: int, public_queries: bool) -> None:
        if queries > 1:
            # Each costs the answerers a forward pass, even in a round that is then abandoned for free.
            raise InputError("a round of tokens takes one prefix")
        super().check(policy, queries, public_queries)
        if not public_queries:
            raise InputError("tokens are voted on a public prefix; use `capc generate`")

    def query_width(self, task: Task) -> int:
        return PROMPT_VALUES

    def voting(self, teachers: Sequence[Teachers]) -> list[TokenTeachers]:
        return [some for some in teachers if isinstance(some, TokenTeachers)]

    def check_teachers(
        self, teachers: Sequence[Teachers], consortium: Consortium, public_queries: bool
    ) -> None:
        if not (writers := self.voting(teachers)):
            raise Refused("this site generates no text; its party.toml needs a [text] table")
        asked = self.mechanism.tokenizer, self.mechanism.vocabulary
        if any((each.tokenizer, each.vocabulary) != asked for each in writers):
            raise Refused("this site's language model has other tokens; all must use one tokenizer")

    def contribution(
        self, teachers: Sequence[Teachers], x: np.ndarray, bound: float = np.inf
    ) -> Iterator[tuple[np.ndarray, int]]:
        writers = self.voting(teachers)
        yield self.mechanism.counts(writers, x), sum(map(len, writers))

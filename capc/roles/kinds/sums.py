"""A round of one sum: each site adds up a clipped vector for each of its people, on a public question."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from capc.errors import InputError, Refused
from capc.mechanisms.sums import ClippedSum
from capc.mpc.channel import Channel
from capc.net.consortium import Consortium, Policy, Task
from capc.roles.kinds.base import RoundKind, Teachers
from capc.roles.kinds.words import WHOLE
from capc.sums.question import read_question
from capc.sums.site import SiteRecords

NO_SUMS = "this consortium allows no sums; its members must agree on `capc consortium policy --sums`"


class SumRound(RoundKind[ClippedSum]):
    serves = ClippedSum
    has_labels = False
    always_public = True
    query_type = np.uint8
    words = WHOLE

    def check(self, policy: Policy, queries: int, public_queries: bool) -> None:
        if queries > 1 or not public_queries:
            raise InputError("a sum takes one public question")
        if not policy.sums:
            raise Refused(NO_SUMS)
        if policy.noise == "shared" and not policy.colluders:
            raise Refused(
                "answerers see earlier sums in later questions, and know their own part of the noise; "
                "sums need `colluders` of 1 or more"
            )

    def query_width(self, task: Task) -> int:
        return self.mechanism.question_bytes

    def voting(self, teachers: Sequence[Teachers]) -> list[SiteRecords]:
        return [some for some in teachers if isinstance(some, SiteRecords)]

    def check_teachers(
        self, teachers: Sequence[Teachers], consortium: Consortium, public_queries: bool
    ) -> None:
        agreed = consortium.schema_fingerprint.hex() if consortium.agreed_schema else None
        held, task = self.voting(teachers), consortium.task
        if len(held) > 1:
            raise Refused("this site holds two sets of records, so one person could count twice; join them")
        widths = prod(task.input_shape), len(task.labels)
        if not held or held[0].widths != widths or (agreed and held[0].schema not in (None, agreed)):
            raise Refused(
                "this site keeps no records for sums under the consortium's schema; "
                "it can opt in by `capc train --keep-records`"
            )

    def contribution(
        self, teachers: Sequence[Teachers], x: np.ndarray, bound: float = np.inf
    ) -> Iterator[tuple[np.ndarray, int]]:
        counts, people = np.zeros(self.shape(len(x)), np.int64), 0
        question = read_question(x.tobytes()) if len(x) else None
        for site in self.voting(teachers):
            if question:
                length = sum(map(prod, question.shapes(*site.widths)))
                # The price is the ticket's, and goes by the form.
                if (question.form, length) != (self.mechanism.form, self.mechanism.length):
                    raise Refused("this question is not of the form or the length that its ticket names")
                for total in site.running_totals(question):  # noqa: B007
                    yield counts, people
                counts[:, 0] += total
            people += len(site)
            yield counts, people

    async def send_release(self, channel: Channel, share: np.ndarray, teachers: int) -> None:
        """Nothing is decided, so nothing is garbled. The querier's masks hide the sum from the guardian."""
        self.words.send(channel, share)
        await channel.finish()

    async def receive_release(
        self, channel: Channel, share: np.ndarray, teachers: int
    ) -> dict[str, np.ndarray]:
        total = share + await self.words.receive(channel, share.shape)
        return self.release(total.view(np.int64), teachers)

"""How the guardian's and the answerers' ledgers keep each other honest. docs/protocol.md has the argument."""

import asyncio
import logging
import math
import secrets
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from typing import Any

from capc.errors import CapcError, PeerFailed, ProtocolError, Refused
from capc.net.directory import Directory
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.net.server import Call
from capc.net.v1 import capc_pb2 as pb
from capc.privacy.accounting import round_up
from capc.privacy.ledger import AnswererLedger, Charge, Entry, GuardianLedger
from capc.roles import messages
from capc.roles.rounds import OpenRounds

log = logging.getLogger("capc")

SYNC_SECONDS = 2.0
WITNESS_SECONDS = 6.0
_PAGE = 200
_RECOVER = "its operator must run `capc ledger recover`"


def _as_charge(outcome: pb.Outcome) -> Charge:
    return Charge(outcome.round, outcome.querier, outcome.price, tuple(outcome.voters), outcome.sequence)


def _as_outcome(charge: Charge, **more: Any) -> pb.Outcome:
    return pb.Outcome(
        round=charge.round,
        querier=charge.querier,
        price=charge.price,
        voters=charge.voters,
        sequence=charge.sequence,
        **more,
    )


class GuardianBooks:
    def __init__(
        self, identity: Identity, roster: Roster, ledger: GuardianLedger, under_way: Container[str]
    ) -> None:
        self._identity, self._roster, self._ledger, self._under_way = identity, roster, ledger, under_way
        self._run = secrets.token_hex(8)
        self._last_sequence = 0
        self._seen: dict[str, int] = {}
        """The latest charge of each answerer that has found this ledger whole since the guardian started."""
        self._news = asyncio.Condition()

    def new_round(self) -> str:
        return self._run + secrets.token_hex(12)

    def behind(self) -> str | None:
        last = self._ledger.last_sequence()
        if last < self._last_sequence and not self._ledger.behind:
            self._fall_behind("an older copy took its place")
        self._last_sequence = last
        return self._ledger.behind

    def check(self, answerer: str | None = None) -> None:
        if reason := self.behind():
            raise Refused(reason)
        if answerer and answerer not in self._seen:
            raise ProtocolError("compare ledgers with the guardian first")

    def outcome(self, round_id: str) -> pb.SignedOutcome:
        """Empty unless the round has ended. One that can no longer be charged ends here, if that is safe."""
        entry = self._ledger.entry(round_id)
        if (
            entry
            and entry.state == "open"
            and round_id not in self._under_way
            and self._never_released(entry)
        ):
            self._ledger.void(round_id)
            entry = self._ledger.entry(round_id)
        if entry is None or entry.state == "open":
            return pb.SignedOutcome()
        # Signed on demand, so that it outlives the guardian's key.
        outcome = _as_outcome(entry, consortium=self._roster.current.id, **entry.result)
        return pb.SignedOutcome(**messages.sign(self._identity, outcome))

    def _never_released(self, entry: Entry) -> bool:
        """After a restart, the ledger might be a copy from before the charge. A witness would then say so."""
        if self.behind():
            return False
        answerers = {member.name for member in self._roster.current.having("answerer")}
        invited = answerers.intersection(pb.Ticket.FromString(entry.ticket).answerers)
        return entry.round.startswith(self._run) or invited <= self._seen.keys()

    async def witnessed(self, entry: Entry) -> None:
        """Wait until a voter holds this charge or a later one, unless all of them have left."""
        if not any(map(self._roster.current.named, entry.voters)):
            return
        try:
            async with asyncio.timeout(WITNESS_SECONDS), self._news:
                await self._news.wait_for(
                    lambda: any(self._seen.get(v, 0) >= entry.sequence for v in entry.voters)
                )
        except TimeoutError:
            raise PeerFailed(
                "no voter has confirmed the charge; ask again once one is back, for free"
            ) from None

    async def sync(self, call: Call) -> pb.SyncReply:
        name, request, ledger = call.caller.name, call.request, self._ledger
        if len(request.unresolved) > _PAGE:
            raise ProtocolError(f"name at most {_PAGE} rounds at a time")
        entries = {round_id: ledger.entry(round_id) for round_id in request.unresolved}
        latest = ledger.entry(request.latest)
        lacks_latest = request.latest and not (latest and name in latest.voters)
        # A round that was recovered from others says nothing of this answerer's part in it.
        known = {
            r for r, e in entries.items() if e and (e.state != "charged" or e.result or name in e.voters)
        }
        lacks_handed_over = any(sent and r not in known for r, sent in request.unresolved.items())
        lacks_some = not request.committed <= round_up(ledger.spent(name))
        if (lacks_latest or lacks_handed_over or lacks_some) and not self.behind():
            self._fall_behind(f"it shows less spent than {name}'s own")
        if reason := self.behind():
            return pb.SyncReply(behind=reason, wants_charges=name in ledger.awaited())
        async with self._news:
            self._seen[name] = request.sequence
            self._news.notify_all()
        # Charges go in their order, so that the answerer's latest vouches for all before it.
        later = ledger.charged_since(name, request.sequence, _PAGE)
        others = [
            r for r, e in entries.items() if not (e and name in e.voters and e.sequence > request.sequence)
        ]
        outcomes = {round_id: self.outcome(round_id) for round_id in (*later, *others)}
        return pb.SyncReply(
            outcomes=[signed for signed in outcomes.values() if signed.body],
            lost=[r for r, signed in outcomes.items() if not signed.body and r not in self._under_way],
        )

    async def recover(self, call: Call) -> pb.Empty:
        charges = [replace(_as_charge(own), voters=(call.caller.name,)) for own in call.request.charges]
        if not all(math.isfinite(c.price) and c.price >= 0 and 0 <= c.sequence < 1 << 62 for c in charges):
            raise ProtocolError("a charge's price or sequence is out of range")
        for proof in call.request.proofs:
            with suppress(Refused):
                charges.append(_as_charge(messages.verify(self._roster.current, pb.Outcome, proof)))
        self._ledger.recover(call.caller.name, charges, last=call.request.last)
        return pb.Empty()

    def _fall_behind(self, cause: str) -> None:
        reason = f"the guardian's ledger is behind: {cause}; {_RECOVER}"
        log.error(reason)
        self._seen.clear()
        self._ledger.fall_behind(reason)


class AnswererBooks:
    def __init__(
        self, name: str, roster: Roster, ledger: AnswererLedger, directory: Directory, rounds: OpenRounds[Any]
    ) -> None:
        self._name, self._roster, self._ledger = name, roster, ledger
        self._directory, self._rounds = directory, rounds
        self.starting: set[str] = set()
        self._syncing = asyncio.Lock()

    async def keep_in_step(self) -> None:
        """For ever. So no reservation waits on a querier's word."""
        trouble = None
        while True:
            earlier, trouble = trouble, None
            try:
                await self.sync()
            except CapcError as error:
                trouble = str(error)
            except Exception as error:
                trouble = f"{type(error).__name__} in the ledger; run `capc ledger verify`"
            if trouble != earlier:
                log.info(trouble or "in step with the guardian")
            await asyncio.sleep(SYNC_SECONDS)

    async def sync(self) -> None:
        async with self._syncing:
            while await self._exchange():
                pass

    async def _exchange(self) -> bool:
        """Whether there is more to tell the guardian."""
        ledger, guardian = self._ledger, self._directory.guardian()
        for round_id, handed_over in ledger.unresolved().items():
            # The guardian never had this vote, and never will.
            if not (handed_over or round_id in self._rounds or round_id in self.starting):
                ledger.void(round_id)
        (latest, sequence), unresolved = ledger.latest(), dict(list(ledger.unresolved().items())[-_PAGE:])
        request = pb.SyncRequest(latest=latest, sequence=sequence, unresolved=unresolved)
        request.committed = round_up(ledger.committed())
        reply = await guardian.call("Sync", request)
        if reply.wants_charges:
            charges = list(map(_as_outcome, ledger.charges()))
            proofs = list(map(pb.SignedOutcome.FromString, ledger.proofs()))
            for at in range(0, max(1, len(charges)), _PAGE):
                some, last = slice(at, at + _PAGE), at + _PAGE >= len(charges)
                await guardian.call(
                    "Recover", pb.RecoverRequest(charges=charges[some], proofs=proofs[some], last=last)
                )
            return True
        if reply.behind:
            raise Refused("".join(filter(str.isprintable, reply.behind[:1000])))
        for round_id in reply.lost:
            self._rounds.drop(round_id)
            ledger.void(round_id)
        for signed in reply.outcomes:
            self._settle(signed, unresolved)
        return ledger.latest()[1] > sequence

    def _settle(self, signed: pb.SignedOutcome, unresolved: Container[str]) -> None:
        outcome = messages.verify(self._roster.current, pb.Outcome, signed)
        self._rounds.drop(outcome.round)
        if self._name not in outcome.voters:
            self._ledger.void(outcome.round, handed_over=bool(outcome.teachers) or not outcome.voters)
            return
        if outcome.round not in unresolved:
            log.warning(
                "took a charge from the guardian's ledger", extra={"fields": {"round": outcome.round}}
            )
        self._ledger.commit(_as_charge(outcome), signed.SerializeToString())

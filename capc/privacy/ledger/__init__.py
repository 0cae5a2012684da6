"""The durable records of what was asked and spent, one for each role."""

from capc.privacy.ledger.answerer import AnswererLedger, Held
from capc.privacy.ledger.base import Charge, Ledger, LedgerLost
from capc.privacy.ledger.guardian import Entry, GuardianLedger
from capc.privacy.ledger.querier import QuerierLedger, Saved
from capc.privacy.ledger.register import CohortRegister

__all__ = [
    "AnswererLedger",
    "Charge",
    "CohortRegister",
    "Entry",
    "GuardianLedger",
    "Held",
    "Ledger",
    "LedgerLost",
    "QuerierLedger",
    "Saved",
]

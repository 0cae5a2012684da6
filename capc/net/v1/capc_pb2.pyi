from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Frame(_message.Message):
    __slots__ = ("version", "payload")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    version: int
    payload: bytes
    def __init__(self, version: _Optional[int] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Mechanism(_message.Message):
    __slots__ = ("name", "parameters", "source")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    parameters: str
    source: bytes
    def __init__(self, name: _Optional[str] = ..., parameters: _Optional[str] = ..., source: _Optional[bytes] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("architecture", "teachers")
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    architecture: str
    teachers: int
    def __init__(self, architecture: _Optional[str] = ..., teachers: _Optional[int] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("consortium", "mechanism", "queries", "public_queries", "ask")
    CONSORTIUM_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_QUERIES_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    consortium: bytes
    mechanism: Mechanism
    queries: int
    public_queries: bool
    ask: bytes
    def __init__(self, consortium: _Optional[bytes] = ..., mechanism: _Optional[_Union[Mechanism, _Mapping]] = ..., queries: _Optional[int] = ..., public_queries: _Optional[bool] = ..., ask: _Optional[bytes] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("round", "querier", "consortium", "mechanism", "labels", "queries", "price", "answerers", "public_queries")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    QUERIER_FIELD_NUMBER: _ClassVar[int]
    CONSORTIUM_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    PRICE_FIELD_NUMBER: _ClassVar[int]
    ANSWERERS_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_QUERIES_FIELD_NUMBER: _ClassVar[int]
    round: str
    querier: str
    consortium: bytes
    mechanism: Mechanism
    labels: _containers.RepeatedScalarFieldContainer[str]
    queries: int
    price: float
    answerers: _containers.RepeatedScalarFieldContainer[str]
    public_queries: bool
    def __init__(self, round: _Optional[str] = ..., querier: _Optional[str] = ..., consortium: _Optional[bytes] = ..., mechanism: _Optional[_Union[Mechanism, _Mapping]] = ..., labels: _Optional[_Iterable[str]] = ..., queries: _Optional[int] = ..., price: _Optional[float] = ..., answerers: _Optional[_Iterable[str]] = ..., public_queries: _Optional[bool] = ...) -> None: ...

class SignedTicket(_message.Message):
    __slots__ = ("body", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("ticket", "seeds", "left_out")
    class SeedsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class LeftOutEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ticket: SignedTicket
    seeds: _containers.ScalarMap[str, bytes]
    left_out: _containers.ScalarMap[str, str]
    def __init__(self, ticket: _Optional[_Union[SignedTicket, _Mapping]] = ..., seeds: _Optional[_Mapping[str, bytes]] = ..., left_out: _Optional[_Mapping[str, str]] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("shapes", "lacks")
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    LACKS_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    lacks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., lacks: _Optional[_Iterable[int]] = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("seed",)
    SEED_FIELD_NUMBER: _ClassVar[int]
    seed: bytes
    def __init__(self, seed: _Optional[bytes] = ...) -> None: ...

class StartReply(_message.Message):
    __slots__ = ("shapes", "hand_over_seed", "lacks")
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    HAND_OVER_SEED_FIELD_NUMBER: _ClassVar[int]
    LACKS_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    hand_over_seed: bytes
    lacks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., hand_over_seed: _Optional[bytes] = ..., lacks: _Optional[_Iterable[int]] = ...) -> None: ...

class FinishReply(_message.Message):
    __slots__ = ("dealer_bytes",)
    DEALER_BYTES_FIELD_NUMBER: _ClassVar[int]
    dealer_bytes: int
    def __init__(self, dealer_bytes: _Optional[int] = ...) -> None: ...

class CloseRequest(_message.Message):
    __slots__ = ("voters",)
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    voters: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, voters: _Optional[_Iterable[str]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("round", "consortium", "voters", "teachers", "silent", "querier", "price", "sequence")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CONSORTIUM_FIELD_NUMBER: _ClassVar[int]
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    QUERIER_FIELD_NUMBER: _ClassVar[int]
    PRICE_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    round: str
    consortium: str
    voters: _containers.RepeatedScalarFieldContainer[str]
    teachers: int
    silent: _containers.RepeatedScalarFieldContainer[int]
    querier: str
    price: float
    sequence: int
    def __init__(self, round: _Optional[str] = ..., consortium: _Optional[str] = ..., voters: _Optional[_Iterable[str]] = ..., teachers: _Optional[int] = ..., silent: _Optional[_Iterable[int]] = ..., querier: _Optional[str] = ..., price: _Optional[float] = ..., sequence: _Optional[int] = ...) -> None: ...

class SignedOutcome(_message.Message):
    __slots__ = ("body", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class SyncRequest(_message.Message):
    __slots__ = ("latest", "sequence", "unresolved", "committed")
    class UnresolvedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bool
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bool] = ...) -> None: ...
    LATEST_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    UNRESOLVED_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    latest: str
    sequence: int
    unresolved: _containers.ScalarMap[str, bool]
    committed: float
    def __init__(self, latest: _Optional[str] = ..., sequence: _Optional[int] = ..., unresolved: _Optional[_Mapping[str, bool]] = ..., committed: _Optional[float] = ...) -> None: ...

class SyncReply(_message.Message):
    __slots__ = ("outcomes", "lost", "behind", "wants_charges")
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    WANTS_CHARGES_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[SignedOutcome]
    lost: _containers.RepeatedScalarFieldContainer[str]
    behind: str
    wants_charges: bool
    def __init__(self, outcomes: _Optional[_Iterable[_Union[SignedOutcome, _Mapping]]] = ..., lost: _Optional[_Iterable[str]] = ..., behind: _Optional[str] = ..., wants_charges: _Optional[bool] = ...) -> None: ...

class RecoverRequest(_message.Message):
    __slots__ = ("charges", "last", "proofs")
    CHARGES_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    PROOFS_FIELD_NUMBER: _ClassVar[int]
    charges: _containers.RepeatedCompositeFieldContainer[Outcome]
    last: bool
    proofs: _containers.RepeatedCompositeFieldContainer[SignedOutcome]
    def __init__(self, charges: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ..., last: _Optional[bool] = ..., proofs: _Optional[_Iterable[_Union[SignedOutcome, _Mapping]]] = ...) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("protocol", "clock", "consortium", "schema", "spent", "spent_by_caller", "behind")
    class SpentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SpentByCallerEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    CONSORTIUM_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    SPENT_BY_CALLER_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    clock: float
    consortium: bytes
    schema: bytes
    spent: _containers.ScalarMap[str, float]
    spent_by_caller: _containers.ScalarMap[str, float]
    behind: str
    def __init__(self, protocol: _Optional[int] = ..., clock: _Optional[float] = ..., consortium: _Optional[bytes] = ..., schema: _Optional[bytes] = ..., spent: _Optional[_Mapping[str, float]] = ..., spent_by_caller: _Optional[_Mapping[str, float]] = ..., behind: _Optional[str] = ...) -> None: ...

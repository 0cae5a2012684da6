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
    __slots__ = ("consortium", "mechanism", "queries", "public_queries")
    CONSORTIUM_FIELD_NUMBER: _ClassVar[int]
    MECHANISM_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_QUERIES_FIELD_NUMBER: _ClassVar[int]
    consortium: bytes
    mechanism: Mechanism
    queries: int
    public_queries: bool
    def __init__(self, consortium: _Optional[bytes] = ..., mechanism: _Optional[_Union[Mechanism, _Mapping]] = ..., queries: _Optional[int] = ..., public_queries: _Optional[bool] = ...) -> None: ...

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
    __slots__ = ("ticket", "seeds")
    class SeedsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    ticket: SignedTicket
    seeds: _containers.ScalarMap[str, bytes]
    def __init__(self, ticket: _Optional[_Union[SignedTicket, _Mapping]] = ..., seeds: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("shapes", "committed")
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    committed: float
    def __init__(self, shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., committed: _Optional[float] = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("seed",)
    SEED_FIELD_NUMBER: _ClassVar[int]
    seed: bytes
    def __init__(self, seed: _Optional[bytes] = ...) -> None: ...

class StartReply(_message.Message):
    __slots__ = ("shapes", "hand_over_seed")
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    HAND_OVER_SEED_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    hand_over_seed: bytes
    def __init__(self, shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., hand_over_seed: _Optional[bytes] = ...) -> None: ...

class FinishReply(_message.Message):
    __slots__ = ("dealer_bytes",)
    DEALER_BYTES_FIELD_NUMBER: _ClassVar[int]
    dealer_bytes: int
    def __init__(self, dealer_bytes: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("round", "consortium", "voters", "teachers", "after_restart")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CONSORTIUM_FIELD_NUMBER: _ClassVar[int]
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    AFTER_RESTART_FIELD_NUMBER: _ClassVar[int]
    round: str
    consortium: bytes
    voters: _containers.RepeatedScalarFieldContainer[str]
    teachers: int
    after_restart: bool
    def __init__(self, round: _Optional[str] = ..., consortium: _Optional[bytes] = ..., voters: _Optional[_Iterable[str]] = ..., teachers: _Optional[int] = ..., after_restart: _Optional[bool] = ...) -> None: ...

class SignedOutcome(_message.Message):
    __slots__ = ("body", "signature")
    BODY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    signature: bytes
    def __init__(self, body: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class SpentReply(_message.Message):
    __slots__ = ("spent",)
    class SpentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SPENT_FIELD_NUMBER: _ClassVar[int]
    spent: _containers.ScalarMap[str, float]
    def __init__(self, spent: _Optional[_Mapping[str, float]] = ...) -> None: ...

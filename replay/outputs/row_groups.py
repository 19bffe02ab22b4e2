"""Joins whole Parquet files into one, without decoding their rows.

polars encodes on every core but cannot add to a file, and Arrow can add to one but uses a single core. A Parquet file
is its row groups and then a footer that says where they lie, so joining files means only correcting those offsets.

The footer is in Thrift's compact protocol. The numbers of its fields are those of the format's `parquet.thrift`.
"""

from io import BytesIO
from typing import Any, BinaryIO

_MAGIC = b"PAR1"
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_BYTES = {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}
"""A Boolean field's type is its value."""
_LONG_LIST = 15

_SCHEMA, _ROWS, _ROW_GROUPS = 2, 3, 4  # of FileMetaData
_CHUNKS, _GROUP_START, _GROUP_ORDINAL = 1, 5, 7  # of RowGroup
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3  # of ColumnChunk
_PAGE_OFFSETS = (9, 10, 11)  # of ColumnMetaData

type _Struct = dict[int, tuple[int, Any]]
"""The type and value of each field, by its number. A list's value is its items' type, and the items."""


class RowGroups:
    """The layout of a file that is being written."""

    def __init__(self, empty: bytes) -> None:
        """`empty` is a file of the right columns with no rows."""
        self._footer = _split(empty)[1]
        self._groups: list[bytes] = []
        self._rows = 0
        self.size = 0
        """The bytes written so far, without any footer."""

    def append(self, file: BinaryIO, part: bytes) -> None:
        """Add the row groups of `part`, which is a whole file."""
        body, footer = _split(part)
        assert footer[_SCHEMA] == self._footer[_SCHEMA]
        start = len(_MAGIC) if self.size else 0
        file.write(body[start:])
        self._groups += [_encoded(_STRUCT, _moved(group, self.size - start)) for group in footer[_ROW_GROUPS][1][1]]
        self._rows += footer[_ROWS][1]
        self.size += len(body) - start

    def write_footer(self, file: BinaryIO) -> None:
        totals = {_ROWS: (_I64, self._rows), _ROW_GROUPS: (_LIST, (_STRUCT, self._groups))}
        footer = _encoded(_STRUCT, self._footer | totals)
        file.writelines([b"" if self.size else _MAGIC, footer, len(footer).to_bytes(4, "little"), _MAGIC])


def _split(file: bytes) -> tuple[memoryview, _Struct]:
    """A file ends with its footer, the footer's length in four bytes, and the magic word."""
    start = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    return memoryview(file)[:start], _decoded(_STRUCT, BytesIO(file[start:]))


def _moved(group: _Struct, distance: int) -> _Struct:
    def move(struct: _Struct, *offsets: int) -> None:
        struct |= {number: (_I64, struct[number][1] + distance) for number in offsets if number in struct}

    move(group, _GROUP_START)
    group.pop(_GROUP_ORDINAL, None)
    for chunk in group[_CHUNKS][1][1]:
        move(chunk, _CHUNK_OFFSET)
        move(chunk[_CHUNK_METADATA][1], *_PAGE_OFFSETS)
        for number in chunk.keys() - {_CHUNK_OFFSET, _CHUNK_METADATA}:
            del chunk[number]  # the optional page indexes, which hold offsets of their own
    return group


def _decoded(kind: int, stream: BytesIO) -> Any:
    if kind == _STRUCT:
        struct, number = {}, 0
        while header := stream.read(1)[0]:
            number = number + (header >> 4) if header >> 4 else _decoded(_I16, stream)
            struct[number] = header & 15, _decoded(header & 15, stream)
        return struct
    if kind == _LIST:
        length, item_kind = divmod(stream.read(1)[0], 16)
        length = _read_varint(stream) if length == _LONG_LIST else length
        return item_kind, [_decoded(item_kind, stream) for _ in range(length)]
    if kind in _FIXED_BYTES:
        return stream.read(_FIXED_BYTES[kind])
    number = _read_varint(stream)
    return stream.read(number) if kind == _BINARY else (number >> 1) ^ -(number & 1)


def _encoded(kind: int, value: Any) -> bytes:
    """A value that is given as bytes is already encoded, unless it is binary."""
    if isinstance(value, bytes):
        return _varint(len(value)) + value if kind == _BINARY else value
    if kind == _STRUCT:
        parts, last = list[bytes](), 0
        for number, field in sorted(value.items()):
            is_near = number - last < 16
            header = bytes([(number - last) << 4 | field[0]]) if is_near else bytes(field[:1]) + _encoded(_I16, number)
            parts += header, _encoded(*field)
            last = number
        return b"".join([*parts, b"\0"])
    if kind == _LIST:
        item_kind, items = value
        length = _varint(len(items)) if len(items) >= _LONG_LIST else b""
        header = bytes([min(len(items), _LONG_LIST) << 4 | item_kind])
        return b"".join([header, length, *(_encoded(item_kind, item) for item in items)])
    return _varint((value << 1) ^ (value >> 63))


def _read_varint(stream: BytesIO) -> int:
    number = shift = 0
    while (byte := stream.read(1)[0]) >= 128:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)

"""Key columns of any type, turned into small integers that index an operator's state."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import polars as pl

from replay.engine.jit import NO_INTS, Array
from replay.engine.rows.batch import Batch
from replay.engine.rows.column import Column, FlatColumn, column_of, flat_layout
from replay.engine.state.dictionary import NULL_CODE, Dictionary, hash_pairs
from replay.errors import QueryError
from replay.times.instants import NANOS_PER_UNIT

_SAMPLE_SHIFT = 58
"""One key in 64 is sampled, by the top bits of its hash."""
_MOST_RETURNING = 1 / 16


class KeyUser(Protocol):
    """An operator that can forget keys. It calls `KeySpace.begin_cycle` before it reads any codes."""

    def keys_in_use(self) -> Array:
        """The codes that can still affect a result, in any order and with repeats.

        Its state under every other code must act as that of a key which has had no rows.
        """


class KeySpace:
    """One numbering of keys, shared by both sides of a join and by all operators that have the same keys."""

    def __init__(self, fields: int) -> None:
        self._fields = [Dictionary() for _ in range(fields)]
        self._pairs = [Dictionary() for _ in range(fields - 1)]
        """Each numbers the pairs of a code for the fields so far and a code for the next field."""
        self.size = NULL_CODE + 1
        """One more than the highest code."""
        self.users: list[KeyUser | None] = []
        """None stands for one that needs every key for ever."""
        self._clock: int | None = None
        self._is_crowded, self._room = False, 0
        self._freed_sample = NO_INTS
        self.generation = 0
        """Rises when codes are freed, which makes those cached for unread rows invalid."""

    def encode(self, fields: Sequence[Column], length: int) -> Array:
        if not fields:
            return np.full(length, NULL_CODE, np.int32)
        whole = self._fields[0]
        codes = _encode_field(whole, fields[0])
        for number, whole in enumerate(self._pairs, 1):
            field = _encode_field(self._fields[number], fields[number])
            codes = whole.encode_integers(codes.astype(np.int64) << 32 | field)
        self.size, self._is_crowded = whole.size, whole.is_crowded and len(whole) > self._room
        return codes

    def begin_cycle(self, clock: int) -> None:
        """Free keys if it is time to. Only a cycle's first user does, or the others would encode its rows again."""
        if clock != self._clock:
            self._clock = clock
            if self._is_crowded:
                self.free_unused()

    def free_unused(self) -> None:
        """Let the codes that no user needs any more stand for other keys."""
        self._is_crowded = False
        if None in self.users:
            return
        codes = np.concatenate([user.keys_in_use() for user in self.users if user is not None])
        self._make_room_for_returning_keys(codes)
        for pairs, dictionary in zip(reversed(self._pairs), reversed(self._fields), strict=False):
            pairs.keep(codes)
            both = pairs.integers(codes)
            dictionary.keep(both & 0xFFFFFFFF)
            codes = both >> 32
        self._fields[0].keep(codes)
        self.generation += 1

    def _make_room_for_returning_keys(self, kept: Array) -> None:
        """Freeing keys that come back is wasted work, so wait longer if many of those freed last time have."""
        known = (self._pairs or self._fields)[-1].codes()
        hashes = self._hashes(known, len(self._pairs))
        is_sampled = hashes >> _SAMPLE_SHIFT == 0
        known, hashes = known[is_sampled], hashes[is_sampled]
        if np.isin(self._freed_sample, hashes).sum() > _MOST_RETURNING * len(self._freed_sample):
            self._room = 4 * len(is_sampled)
        self._freed_sample = hashes[~np.isin(known, kept)]

    def _hashes(self, codes: Array, last_field: int) -> Array:
        """Of the keys' values up to a field. Unlike a code, a hash stays the same when a key comes back."""
        if not last_field:
            return self._fields[0].hashes(codes)
        both = self._pairs[last_field - 1].integers(codes)
        return hash_pairs(self._hashes(both >> 32, last_field - 1), self._fields[last_field].hashes(both & 0xFFFFFFFF))

    def state_bytes(self) -> int:
        return sum(each.state_bytes() for each in (*self._fields, *self._pairs))


def _encode_field(dictionary: Dictionary, field: Column) -> Array:
    if not isinstance(field, FlatColumn):
        return dictionary.encode_strings(field.boxed)
    if field.values.itemsize > 8:
        return dictionary.encode_views(field.values, field.valid)
    # Floats are keyed by their bits, which is sound since `_normalised` leaves one zero and one NaN.
    is_wide = field.values.itemsize == 8
    return dictionary.encode_integers(field.values if is_wide else field.numbers(np.int64), field.valid)


class KeyReader:
    """Reads one table's keys into a key space. A field is a column as it is, or an expression over it."""

    def __init__(self, space: KeySpace, names: Sequence[str], fields: Sequence[str | pl.Expr]) -> None:
        self.space = space
        self.names = frozenset(names)
        self._fields = fields

    def encode(self, batch: Batch) -> Array:
        fields = [
            batch.column(field) if isinstance(field, str) else column_of(batch.frame().select(field).to_series())
            for field in self._fields
        ]
        return self.space.encode(fields, batch.length)

    def state_bytes(self) -> int:
        return self.space.state_bytes()


Key = tuple[str, pl.DataType]


class KeyReaders:
    """Hands operators that use the same keys the same readers, so that each row is encoded once."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[Key, Key], ...], tuple[KeyReader, KeyReader]] = {}

    def for_groups(self, keys: Sequence[Key], user: KeyUser | None = None) -> KeyReader:
        """Without a `user` to say which keys are still needed, every code keeps its meaning for ever."""
        reader = self.for_join(keys, keys)[0]
        reader.space.users.append(user)
        return reader

    def for_join(self, left: Sequence[Key], right: Sequence[Key]) -> tuple[KeyReader, KeyReader]:
        """The caller must add to the `users` of the readers' space, once it is built and can no longer raise."""
        pairs = tuple(zip(left, right, strict=True))
        if pairs not in self._known:
            left_fields = [field for one, other in pairs for field in _comparable_fields(one, other)]
            right_fields = [field for one, other in pairs for field in _comparable_fields(other, one)]
            space = KeySpace(len(left_fields))
            reader = KeyReader(space, [name for name, _ in left], left_fields)
            is_same = all(one == other for one, other in pairs)
            other_reader = reader if is_same else KeyReader(space, [name for name, _ in right], right_fields)
            self._known[pairs] = reader, other_reader
        return self._known[pairs]


def _is_text(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum)


def _comparable_fields(key: Key, other_key: Key) -> list[str | pl.Expr]:
    """Integers or strings that are equal for two rows exactly when their keys are equal in value."""
    (name, dtype), (other_name, other) = key, other_key
    column = pl.col(name)
    if dtype == pl.Null:
        typed = pl.Int64() if other == pl.Null else other
        fields = _normalised(column.cast(typed), typed, typed)
    else:
        other = dtype if other == pl.Null else other
        fields = _normalised(column, dtype, other)
    if fields is None:
        raise QueryError(
            f"The key {name!r} ({dtype}) cannot be compared with {other_name!r} ({other}). Give both one"
            f" type first, for example with update(pl.col({name!r}).cast(...))."
        )
    return [name if field is column else field for field in fields]


def _normalised(column: pl.Expr, dtype: pl.DataType, other: pl.DataType) -> list[pl.Expr] | None:
    if isinstance(dtype, pl.BaseExtension) and dtype == other:
        return _normalised(column.ext.storage(), dtype.ext_storage(), dtype.ext_storage())  # type: ignore[arg-type]
    if _is_text(dtype) and _is_text(other):
        return [column if dtype == pl.String else column.cast(pl.String)]
    if dtype.is_numeric() and other.is_numeric():
        return _normalised_numbers(column, dtype, other)
    if isinstance(dtype, pl.Datetime | pl.Duration) and isinstance(other, type(dtype)):
        if (getattr(dtype, "time_zone", None) is None) != (getattr(other, "time_zone", None) is None):
            return None
        if dtype.time_unit == other.time_unit:
            return [column]
        # Splitting at the millisecond avoids the overflow of a cast to the finer unit.
        scale = NANOS_PER_UNIT[dtype.time_unit]
        ticks, per_milli = column.to_physical(), NANOS_PER_UNIT["ms"] // scale
        return [ticks // per_milli, ticks % per_milli * scale]
    if isinstance(dtype, pl.Struct) and isinstance(other, pl.Struct):
        if list(dtype.to_schema()) != list(other.to_schema()):
            return None
        fields = [column.is_null().cast(pl.Int8)]
        for (name, inner), other_inner in zip(pl.Schema(dtype).items(), pl.Schema(other).values(), strict=True):
            inner_fields = _normalised(column.struct.field(name), inner, other_inner)
            if inner_fields is None:
                return None
            fields += inner_fields
        return fields
    if dtype != other or dtype == pl.Object:
        return None
    if dtype.is_nested():
        return [pl.struct(_as_json(column, dtype).alias("key")).struct.json_encode()]
    return [column if flat_layout(dtype) else column.cast(pl.Int8)]


def _as_json(value: pl.Expr, dtype: Any) -> pl.Expr:
    """The value in types that JSON spells exactly: it has no bytes, no infinity and two zeros."""
    if isinstance(dtype, pl.List | pl.Array):
        items = value if isinstance(dtype, pl.List) else value.arr.to_list()
        return items.list.eval(_as_json(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Struct):
        fields = (_as_json(value.struct.field(each.name), each.dtype).alias(each.name) for each in dtype.fields)
        return pl.when(value.is_not_null()).then(pl.struct(fields))
    if dtype.is_float():
        return pl.when(value == 0).then(pl.lit("0")).otherwise(value.cast(pl.String))
    return value.bin.encode("hex") if dtype == pl.Binary else value


def _normalised_numbers(column: pl.Expr, dtype: pl.DataType, other: pl.DataType) -> list[pl.Expr]:
    both = (dtype, other)
    if all(one.is_integer() for one in both):
        signs_clash = pl.UInt64 in both and any(one.is_signed_integer() for one in both)
        return [column if all(map(flat_layout, both)) and not signs_clash else column.cast(pl.String)]
    if not any(one.is_float() for one in both):
        return [column.cast(pl.String).str.replace(r"\.0*$|(\.\d*[1-9])0+$", "${1}")]
    real = column.cast(pl.Float64)
    real = pl.when(real == 0).then(0.0).when(real.is_nan()).then(float("nan")).otherwise(real)
    if not any(one.is_integer() for one in both):
        return [real]
    # Neighbouring large integers round to one float, and the remainder tells them apart.
    if dtype.is_integer():
        return [real, (column.cast(pl.Int128) - real.cast(pl.Int128)).cast(pl.Int64)]
    return [real, pl.when(column.is_not_null()).then(pl.lit(0, pl.Int64))]

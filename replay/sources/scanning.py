"""Choosing the reader for a source."""

from dataclasses import replace
from typing import Any

import polars as pl

from replay.sources.in_memory import private_frame
from replay.sources.parquet import open_parquet
from replay.sources.parts import Part, Request, reading
from replay.sources.paths import Listing


def frame_part(source: Any, request: Request) -> Part:
    frame = private_frame(source, request)
    return Part(None, frame.schema, [frame.height], lambda _, columns: frame[columns])


def is_lazy(source: object) -> bool:
    return False


def file_parts(listing: Listing, request: Request) -> list[Part]:
    parts = []
    for path in listing.files:
        with reading(path):
            parts.append(open_parquet(path))
    return parts

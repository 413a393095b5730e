"""Reads the language-model example's text."""

import unicodedata
from pathlib import Path

import chardet
from job import say

# Plain ASCII can look like these, which nobody saves a file in.
ESCAPE_ENCODINGS = ["hz", "utf-7"]


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text without a byte-order mark, with composed accents, and with plain newlines."""
    if encoding is None:
        data = path.read_bytes()
        encoding = chardet.detect(
            data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=ESCAPE_ENCODINGS
        )["encoding"]
        if encoding is None:
            raise SystemExit(f"{path} does not look like text. If it is, name its --encoding")
        # Other code pages are easily taken for each other, which would change letters unnoticed.
        if not encoding.lower().startswith(("utf-", "windows-1252")):
            raise SystemExit(f"{path} is not Unicode, and may be {encoding}. Name its --encoding")
    say(f"reading {path} as {encoding}")
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding).removeprefix("\ufeff"))
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"cannot read {path}: {error}. Name its --encoding") from error

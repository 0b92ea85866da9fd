"""Accounting for the data that a pack does not use."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tensoryard.runtime import warn_caller

_MOST_KINDS_NAMED = 8
_NOT_DATA = re.compile(
    r"readme(?!.*\.(csv|tsv|jsonl)$).*"
    r"|(licen[cs]e|copying|citation|notice|changelog|(md5|sha\d*)sums?|checksums?)(\.(txt|pdf|cff))?"
    r"|thumbs\.db|desktop\.ini|icon\r|_success|_(common_)?metadata|_(started|committed)_\d+"
    r"|(dataset_infos?|_?info|sizes|.*_stats)\.json|.*\.(md|rst|py|sh|ipynb|log|md5|sha\d+|crc|lock|tmp)",
    re.IGNORECASE | re.DOTALL,
)


def is_not_data(path: str) -> bool:
    """Whether a file says something about a dataset, or nothing at all, and is none of its data."""
    return bool(_NOT_DATA.fullmatch(path.rpartition("/")[2]))


class Unused(NamedTuple):
    kind: str  # Follows the count, as in "3 .txt file(s)".
    advice: str
    number: int = 1


class LeftOut:
    """Whatever held data and was not used, counted by kind. The first advice for a kind is kept."""

    def __init__(self, entries: Iterable[Iterable] = ()) -> None:
        self._counts: Counter[str] = Counter()
        self._advice: dict[str, str] = {}
        self.update(entries)

    def entries(self) -> list[Unused]:
        return [Unused(kind, self._advice[kind], count) for kind, count in self._counts.items()]

    def add(self, kind: str, advice: str, number: int = 1) -> None:
        self._counts[kind] += number
        self._advice.setdefault(kind, advice)

    def update(self, entries: Iterable[Iterable]) -> None:
        for entry in entries:
            self.add(*entry)

    def lines(self) -> list[str]:
        kinds = self._counts.most_common(_MOST_KINDS_NAMED)
        lines = [f"{count:,} {kind} ({self._advice[kind]})" for kind, count in kinds]
        if others := self._counts.total() - sum(count for _, count in kinds):
            lines.append(f"{others:,} of other kinds")
        return lines

    def warn(self) -> None:
        if self._counts:
            warn_caller(f"not packed: {'; '.join(self.lines())}")

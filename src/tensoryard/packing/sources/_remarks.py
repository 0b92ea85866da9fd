"""What pack tells the user unasked: that a result is in doubt, and what it did not use."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from tensoryard.runtime import warn_caller

_MOST_KINDS_NAMED = 8
_LITTER = re.compile(
    r"readme(?!.*\.(csv|tsv|jsonl)$).*"
    r"|(licen[cs]e|copying|citation|notice|changelog|(md5|sha\d*)sums?|checksums?)(\.(txt|pdf|cff))?"
    r"|thumbs\.db|desktop\.ini|icon\r|_success|_(common_)?metadata|_(started|committed)_\d+"
    r"|(dataset_infos?|_?info|sizes|.*_stats)\.json|.*\.(md|rst|py|sh|ipynb|log|md5|sha\d+|crc|lock|tmp)",
    re.IGNORECASE | re.DOTALL,
)


def doubt(text: str) -> None:
    warn_caller(text)


def is_litter(path: str) -> bool:
    """Whether a file says something about a dataset, or nothing at all, and is none of its data."""
    return bool(_LITTER.fullmatch(path.rpartition("/")[2]))


class LeftOut:
    """Whatever held data and was not used, counted by kind."""

    def __init__(self, entries: Iterable[tuple[str, str, int]] = ()) -> None:
        self._counts: Counter[str] = Counter()
        self._advice: dict[str, str] = {}
        for entry in entries:
            self.add(*entry)

    def to_json(self) -> list[tuple[str, str, int]]:
        """The arguments of `add` for each kind."""
        return [(kind, self._advice[kind], count) for kind, count in self._counts.items()]

    def add(self, kind: str, advice: str, count: int = 1) -> None:
        """`kind` follows the count, as in "3 .txt file(s)". The first `advice` for a kind is kept."""
        self._counts[kind] += count
        self._advice.setdefault(kind, advice)

    def update(self, other: LeftOut) -> None:
        for entry in other.to_json():
            self.add(*entry)

    def lines(self) -> list[str]:
        kinds = self._counts.most_common(_MOST_KINDS_NAMED)
        lines = [f"{count:,} {kind} ({self._advice[kind]})" for kind, count in kinds]
        if others := self._counts.total() - sum(count for _, count in kinds):
            lines.append(f"{others:,} of other kinds")
        return lines

    def warn(self) -> None:
        if self._counts:
            doubt(f"not packed: {'; '.join(self.lines())}")

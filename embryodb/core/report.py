"""What a command returns: its report, as text and as a table."""

import dataclasses
import html
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from embryodb.core.text import aligned

if TYPE_CHECKING:
    import pandas as pd

Record = Mapping[str, Any]

REPR_WIDTH = 100  # characters


class Report:
    """The base of every command's result. A subclass is a dataclass with `__str__`, and usually `records`."""

    def __init_subclass__(cls) -> None:
        cls.__repr__ = Report.__repr__  # type: ignore[method-assign]  # or `dataclass` would write a long one

    def records(self) -> Iterable[Record]:
        """The rows of `table`, with numbers as numbers. By default, the fields as one row."""
        return [{field.name: getattr(self, field.name) for field in dataclasses.fields(self)}]  # type: ignore[arg-type]

    @property
    def table(self) -> "pd.DataFrame":
        """The report's figures, with a row for each specimen, gene or other subject."""
        import pandas as pd

        return pd.DataFrame(list(self.records()))

    def __str__(self) -> str:
        records = list(self.records())
        return aligned(list(records[0]), [list(record.values()) for record in records]) if records else ""

    def __repr__(self) -> str:
        first, _, rest = str(self).partition("\n")
        summary = " ".join(first.split())
        more = " ..." if rest or len(summary) > REPR_WIDTH else ""
        return f"<{type(self).__name__}: {summary[:REPR_WIDTH]}{more}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


class Message(Report, str):
    """The report of a command that has only a sentence or two to say."""

    __str__ = str.__str__

    def records(self) -> list[Record]:
        return [{"message": line} for line in self.splitlines()]

"""What an atlas holds, as text for `info` and as HTML for notebooks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from embryodb.core.report import Record, Report
from embryodb.core.text import aligned, counted
from embryodb.query.session import Session, user_errors
from embryodb.spec import IMAGES, Part
from embryodb.store.choices import all_choices
from embryodb.store.snapshot import Snapshot

MOST_SHOWN = 12  # specimens in a notebook, before the rest is folded away
_SPECIMENS = """
SELECT s.specimen, s.kind, s.space_calibrated, s.time_calibrated, s.start_time, s.stage,
    count(f.frame) AS frames, min(f.time) AS first_time, max(f.time) AS last_time
FROM _stored_specimens() s LEFT JOIN frames f USING (specimen) GROUP BY ALL ORDER BY s.specimen
"""
_MATCHED = """
SELECT specimen, string_agg(
    concat(target, ' (', if(status = 'ok', floor(100 * matched_share)::INT || '%', status), ')'), ', ' ORDER BY target)
FROM registrations GROUP BY specimen
"""


@dataclass(frozen=True)
class Info(Report):
    root: str
    version: int
    commit: int
    specimens: list[dict[str, Any]]
    tables: dict[str, tuple[int, int]]  # the rows and files of each stored table
    notes: list[str]

    def records(self) -> list[Record]:
        return list(self.specimens)

    def __str__(self) -> str:
        head = f"{self.root}: format version {self.version}, commit {self.commit}"
        blocks = [f"{head}, {counted(len(self.specimens), 'specimen')}"]
        if self.specimens:
            blocks.append(aligned(list(self.specimens[0]), [list(row.values()) for row in self.specimens]))
        if self.tables:
            blocks.append(aligned(("table", "rows", "files"), self._table_rows))
        return "\n\n".join(blocks + self.notes)

    def _repr_html_(self) -> str:
        specimens = sorted(self.specimens, key=lambda row: ("canonical", "live", "fixed").index(row["kind"]))
        facts = [f"{count:,} {kind}" for kind, count in Counter(row["kind"] for row in specimens).items()]
        facts = [
            ", ".join(facts) or "no specimens",
            counted(sum(row["nuclei"] for row in specimens), "nucleus", "nuclei"),
        ]
        blocks = [f"<p><b>{escape(self.root)}</b><br>{' · '.join(facts)} · commit {self.commit}</p>"]
        header = [name for name in next(iter(specimens), ()) if any(row[name] for row in specimens)]
        rows = [[row[name] for name in header] for row in specimens]
        if rows:
            blocks.append(_html_table(header, rows[:MOST_SHOWN]))
        if rest := rows[MOST_SHOWN:]:
            blocks.append(_folded(counted(len(rest), "more specimen"), _html_table(header, rest)))
        tables = _html_table(("table", "rows", "files"), self._table_rows)
        blocks += [
            _folded(counted(len(self.tables), "table"), tables),
            *(f"<p>{escape(note)}</p>" for note in self.notes),
        ]
        # MathJax is kept from reading a name such as $x$: by the classes, or else by the spans.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'.replace(
            "$", "<span>$</span>"
        )

    @property
    def _table_rows(self) -> list[tuple[str, int, int]]:
        return [(name, *size) for name, size in self.tables.items()]


def overview(session: Session, snapshot: Snapshot) -> Info:
    with user_errors():
        rows, matched = session.relation(_SPECIMENS).fetchall(), dict(session.relation(_MATCHED).fetchall())
    specimens, manifest = [], snapshot.manifest
    said, measured = _choices(snapshot), defaultdict(set)
    for key in snapshot.by_key:
        if key.gene:
            measured[key.specimen].add(key.gene)
    for name, kind, space, time, start, stage, frames, first, last in rows:
        genes = measured[name]
        specimens.append(
            {
                "specimen": name,
                "kind": kind,
                "frames": frames,
                **{table: snapshot.row_count(table, name) for table in ("cells", "nuclei")},
                "space": "µm" if space else "uncalibrated",
                "time": _span(first, last, time, start) if kind != "fixed" else _stage(stage),
                "genes": ", ".join(sorted(genes)) if len(genes) < 5 else f"{len(genes)} genes",
                "images": ", ".join(map(_image, snapshot.parts(IMAGES, name))),
                "matched to": matched.get(name, ""),
                **{column: ", ".join(words.get(name, ())) for column, words in said.items()},
            }
        )
    tables = {
        table: (sum(part.get("rows", 0) for part in parts), len({part["path"] for part in parts}))
        for table, parts in sorted(manifest["tables"].items())
    }
    return Info(snapshot.root, manifest["version"], manifest["commit"], specimens, tables, [])


def _choices(snapshot: Snapshot) -> dict[str, dict[str | None, list[str]]]:
    """For the columns `role` and `remembered`, if they have entries, each specimen's."""
    found: dict[str, dict[str | None, list[str]]] = {}
    for key, value in sorted(all_choices(snapshot).items(), key=lambda item: item[0].name != "role"):
        if key.name != "annotations":
            word = str(value) if key.name == "role" else f"{key.name}={value}"
            column = found.setdefault("role" if key.name == "role" else "remembered", {})
            column.setdefault(key.specimen, []).append(f"{word} ({key.target})" if key.target else word)
    return found


def _span(first: float | None, last: float | None, calibrated: bool, start: float | None) -> str:
    if first is None or last is None or not calibrated:
        return "uncalibrated"
    origin = "the first frame" if start is None else "fertilisation"
    return f"{first:.5g} to {last:.5g} min from {origin}"


def _image(part: Part) -> str:
    name = part.get("name", "")
    return f"{name} with masks" if name == "image" and part.get("attributes", {}).get("masks") else name


def _stage(stage: float | None) -> str:
    return "no stage given" if stage is None else f"{stage:g} min"


def _html_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    sides = ["right" if isinstance(value, int) else "left" for value in (rows[0] if rows else header)]

    def line(tag: str, values: Iterable[object]) -> str:
        texts = (f"{value:,}" if isinstance(value, int) else escape(str(value)) for value in values)
        cells = (
            f'<{tag} style="text-align:{side}">{text}</{tag}>'
            for text, side in zip(texts, sides, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"

"""The `demo` command."""

import logging
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from embryodb.atlas import folder_of, open
from embryodb.commands.demo.laboratory import accuracy, make_laboratory
from embryodb.commands.run import run
from embryodb.commands.sql import sql
from embryodb.core.errors import EmbryoDBError
from embryodb.core.report import Record, Report
from embryodb.core.text import aligned

QUESTIONS = {
    "In which cells does gene1 come on, and how large do their clones grow?": """
SELECT name, round(time) AS minutes, cells_on, round(probability, 3) AS probability
FROM onsets('canonical', 'gene1') ORDER BY cells_on DESC, name LIMIT 5""",
    "Did the cells that express a gene at {late} min inherit it from those at {early} min?": """
SELECT o.gene, o.origin, count(*) AS cells, round(avg(o.probability), 3) AS probability
FROM (SELECT DISTINCT gene FROM gene_coverage) g, expression_origin('canonical', g.gene, {early}, {late}) o
GROUP BY ALL ORDER BY ALL""",
    "Which cells' cycles vary most between embryos?": """
SELECT name, round(cycle_length_mean) AS minutes, round(cycle_length_sd, 1) AS sd, n_embryos
FROM canonical_cells WHERE cycle_length_sd IS NOT NULL ORDER BY sd DESC, name LIMIT 5""",
}


@dataclass(frozen=True)
class Demo(Report):
    atlas: str
    accuracy: dict[str, tuple[str, float]]  # by stage: what was measured, and the result
    answers: list[tuple[str, str, str]]  # each question, its SQL and its answer

    def records(self) -> list[Record]:
        return [
            {"stage": stage, "measure": what, "result": value}
            for stage, (what, value) in self.accuracy.items()
        ]

    def __str__(self) -> str:
        scores = [(stage, what, round(value, 3)) for stage, (what, value) in self.accuracy.items()]
        return "\n\n".join(
            [
                aligned(("stage", "against the simulation's truth", "result"), scores),
                *(
                    f"{question}{query}\n\n{answer}".replace("\n", "\n    ")
                    for question, query, answer in self.answers
                ),
                f"To see it:  embryodb view {shlex.quote(self.atlas)}",
            ]
        )


def demo(atlas: str | Path, *, files: str | Path | None = None, seed: int = 0) -> Demo:
    """Simulate a study's images, run every stage on them, and ask three questions.

    Three live embryos grow from 38 cells to about 300, four are fixed and stained, and 1,500 cells are sequenced.

    Args:
        atlas: A new folder for the atlas.
        files: A new folder in which to keep the images, the counts and the study file.
        seed: Which species to simulate.
    """
    root = folder_of(atlas)
    for folder in [root, Path(files)] if files else [root]:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise EmbryoDBError(f"{folder} exists. The demo needs a new folder.")
    if seed < 0:
        raise EmbryoDBError(f"The seed must not be negative, as {seed} is.")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(files or scratch)).mkdir(parents=True, exist_ok=True)
        logging.getLogger("embryodb").info("Simulating images")
        lab = make_laboratory(folder, root, seed)
        if (report := run(lab.study)).failed:
            raise EmbryoDBError(str(report))
    times = dict(zip(("early", "late"), lab.stain_times, strict=True))
    with open(root) as opened:
        asked = [(question.format(**times), query.format(**times)) for question, query in QUESTIONS.items()]
        answers = [(question, query, str(sql(opened, query))) for question, query in asked]
        return Demo(str(atlas), accuracy(opened, lab), answers)

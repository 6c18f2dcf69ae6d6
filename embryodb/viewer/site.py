"""Every file of the viewer for one snapshot, made when it is asked for. Serving and `--out` both use these."""

import re
import shutil
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from embryodb.core.errors import EmbryoDBError
from embryodb.core.progress import progress
from embryodb.spec.tables.expression import EVIDENCE
from embryodb.store.snapshot import Snapshot, open_snapshot
from embryodb.viewer import palettes
from embryodb.viewer.content import SpecimenContent
from embryodb.viewer.packing import script

PAGE = Path(__file__).with_name("page")
OPEN_SPECIMENS = 4  # whose lineages stay in memory


class Site:
    """A specimen's files are in a folder named after its number, so no name enters a path."""

    def __init__(
        self,
        snapshot: Snapshot,
        specimens: Sequence[str] = (),
        *,
        served: bool = False,
        editable: bool = False,
    ) -> None:
        names = dict.fromkeys(map(snapshot.require, specimens)) or snapshot.specimens
        if not names:
            raise EmbryoDBError(f"{snapshot.root} has no specimen to show. Add one with `embryodb import`.")
        self.snapshot, self.served, self.editable = snapshot, served, editable
        self._asked = list(names) if specimens else []
        self._numbers = {name: number for number, name in enumerate(names)}
        self.specimens = [(snapshot, name) for name in names]  # dropped images follow, from their own atlas
        self._page = {path.relative_to(PAGE).as_posix(): path for path in PAGE.rglob("*.*")}
        self.content = lru_cache(OPEN_SPECIMENS)(self._content)

    def at(self, commit: int) -> "Site":
        """The site of another commit, with the same dropped images."""
        snapshot = open_snapshot(self.snapshot.root, commit)
        names = [name for name in self._asked if name in snapshot.specimens]
        site = Site(snapshot, names, served=self.served, editable=self.editable)
        site._asked = self._asked
        site.specimens += self.specimens[len(self._numbers) :]
        return site

    def named(self, specimen: object) -> SpecimenContent:
        names = [name for _, name in self.specimens]
        if specimen not in names:
            raise EmbryoDBError(f"The page has no specimen {specimen}.")
        return self.content(names.index(specimen))

    def _content(self, number: int) -> SpecimenContent:
        return SpecimenContent(*self.specimens[number], self._targets(number))

    def _targets(self, number: int) -> dict[str, int]:
        snapshot, name = self.specimens[number]
        targets = (part["target"] for part in snapshot.parts("transforms", name))
        return {target: self._numbers[target] for target in targets if target in self._numbers}

    def _index(self) -> dict[str, object]:
        return {
            "title": Path(self.snapshot.root).name,
            "commit": self.snapshot.manifest["commit"],
            "served": self.served,
            "editable": self.editable,
            "answers": self.served and self.snapshot.filesystem is None,
            "specimens": [
                {
                    "name": name,
                    "canonical": bool(snapshot.parts("canonical_cells", name)),
                    "dropped": snapshot is not self.snapshot,
                    "targets": list(self._targets(number).values()),
                }
                for number, (snapshot, name) in enumerate(self.specimens)
            ],
            "evidence": EVIDENCE,
            "palettes": {name.lower(): value for name, value in vars(palettes).items() if name.isupper()},
        }

    def read(self, path: str) -> bytes | None:
        """A file of the site, if there is one of that name."""
        if path in self._page:
            return self._page[path].read_bytes()
        if path == "data/atlas.js":
            return script(self._index())
        asked = re.fullmatch(r"data/([0-9]{1,9})/([\w-]+)\.js", path)
        if not asked or int(asked[1]) >= len(self.specimens):
            return None
        content = self.content(int(asked[1]))
        made = make() if (make := content.files.get(asked[2])) else content.tile(asked[2])
        return None if made is None else script(made)

    def write(self, folder: Path) -> None:
        shutil.copytree(PAGE, folder, copy_function=shutil.copyfile)
        for number in progress(range(len(self.specimens)), "Writing specimens"):
            (own := folder / "data" / str(number)).mkdir(parents=True)
            for name, make in self.content(number).files.items():
                (own / f"{name}.js").write_bytes(script(make()))
        (folder / "data" / "atlas.js").write_bytes(script(self._index()))

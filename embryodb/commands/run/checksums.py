"""What a study's files hold. They count by their content, so a study can be moved, copied or touched."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from embryodb.commands.import_.sample import Sample
from embryodb.formats.images import address_of
from embryodb.formats.registry import companions

LARGE = 2**22  # a file or folder above this is read again only when its sizes or dates change
LABELS = ("species", "replicate", "temperature", "stage", "start_time")  # these need no new import


def given_options(sample: Sample) -> dict[str, object]:
    """Only what differs from the default, so that a new option of `import` changes no digest."""
    plain = vars(Sample(sample.file))
    return {name: value for name, value in vars(sample).items() if value != plain[name] and name != "place"}


class Checksums:
    def __init__(self, atlas: Path) -> None:
        self._file = atlas / "staging" / "checksums.json"
        self._known: dict[str, str] = {}
        with suppress(OSError, ValueError, RecursionError):
            self._known = json.loads(self._file.read_bytes())
        self._saved = len(self._known)

    def digest(self, *values: object) -> str:
        """Of options, in which paths and samples stand for what they hold."""
        text = json.dumps(values, sort_keys=True, default=self._contents)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def save(self) -> None:
        """Keep those of large files for the next run, if there is an atlas to keep them in."""
        if len(self._known) > self._saved and (self._file.parents[1] / "atlas.json").exists():
            self._file.parent.mkdir(exist_ok=True)
            self._file.write_text(json.dumps(self._known))
            self._saved = len(self._known)

    def _contents(self, value: object) -> object:
        if isinstance(value, Path):
            return self._of_path(value)
        if not isinstance(value, Sample):
            return str(value)
        file = value.file
        options = {
            name: given
            for name, given in given_options(value).items()
            if name not in (*LABELS, "own", "replace", "name")
        }
        if value.link or address_of(file):  # the atlas holds its path, and it may be too large to read
            return [address_of(file) or str(file.resolve()), _stamps(file), options]
        return [file, companions(file), options]

    def _of_path(self, path: Path) -> str:
        stamps = _stamps(path)
        key = self.digest(str(path), stamps)
        if key in self._known:
            return self._known[key]
        sums = {}
        for name in stamps:
            with (path / name).open("rb") as file:
                sums[name] = hashlib.file_digest(file, "sha256").hexdigest()
        if sum(size for size, _ in stamps.values()) > LARGE:
            self._known[key] = self.digest(sums)
        return self.digest(sums)


def _stamps(path: Path) -> dict[str, tuple[int, int]]:
    """The size and date of a file, or of each file in a folder."""
    files = (file for file in (path, *path.rglob("*")) if file.name not in (".DS_Store", "Thumbs.db"))
    return {
        str(file.relative_to(path)): ((stat := file.stat()).st_size, stat.st_mtime_ns)
        for file in files
        if file.is_file()
    }

"""What the user's options say about an image's axes, for files that do not say it themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from embryodb.core.errors import EmbryoDBError
from embryodb.core.text import counted

MOST_CHANNELS = 6  # an unnamed axis that is longer than this is not taken for channels


class SeveralImages(Exception):
    """Ends a reader that was only asked what a file holds. Its argument has the name of each series."""


@dataclass(frozen=True)
class Hints:
    axes: str | None = None  # such as "TZYX"; overrides the file
    series: int | None = None  # which of a file's images, from 0
    fixed: bool = False  # there is one frame
    movie: bool = False  # there are several
    channels: bool = False  # a channel was asked for
    listing: bool = False  # raise `SeveralImages` where there is a choice
    like: tuple[int, ...] | None = None  # for masks: their image's shape as T, Z, Y, X

    def pick(self, names: Sequence[str], own: Sequence[int] | None = None) -> int:
        """The index of the chosen one among a file's images. `own` are those whose pixels the file itself holds."""
        own = range(len(names)) if own is None else own
        if self.series is None and len(own) == 1:
            return own[0]
        if self.listing:
            raise SeveralImages({index: names[index] for index in own})
        if self.series is None or not 0 <= self.series < len(names):
            choices = ", ".join(f"{index} ({name})" for index, name in enumerate(names[:20]))
            raise EmbryoDBError(
                f"it holds {counted(len(names), 'image')}. Choose one with --series: {choices}."
            )
        return self.series

    def choose(
        self, scenes: Sequence[tuple[str, Mapping[str, int]]], own: Sequence[int] | None = None
    ) -> tuple[int, dict[str, int]]:
        """`pick` among named scenes that have axes of these sizes which count images: a scene, and an index on each."""
        choices: list[tuple[int, dict[str, int]]] = []
        for number, (_, sizes) in enumerate(scenes):
            long = {axis: range(size) for axis, size in sizes.items() if size > 1}
            choices += [(number, dict(zip(long, at, strict=True))) for at in product(*long.values())]
        names = [
            "_".join([scenes[number][0]] * (len(scenes) > 1) + [f"{axis}{at}" for axis, at in index.items()])
            for number, index in choices
        ]
        held = [at for at, (number, _) in enumerate(choices) if own is None or number in own]
        return choices[self.pick(names, held)]

    def name_axes(self, stated: str, shape: Sequence[int]) -> tuple[str, bool]:
        """Letters of TCZYX for the axes that are longer than 1, and whether they are a guess.

        In `stated`, S stands for colour samples, and any letter outside TCZYX for an unnamed axis.
        """
        sizes = [size for size in shape if size > 1]
        if self.axes is not None:
            given = (
                _of_long_axes(self.axes.upper(), shape) if len(self.axes) == len(shape) else self.axes.upper()
            )
            if not len(given) == len(set(given) & set("TCZYX")) == len(sizes):
                raise EmbryoDBError(
                    f"--axes {self.axes} does not fit its shape, {tuple(sizes)}. Give a different one of the "
                    "letters T, C, Z, Y and X for each axis."
                )
            return given, False
        letters = _of_long_axes(stated, shape)
        if self.like and [size for size in self.like if size > 1] == sizes:
            fitting = _of_long_axes("TZYX", self.like)
            return letters if sorted(letters) == sorted(fitting) else fitting, False
        if "C" not in letters:
            channels_last = letters.endswith("QYX") and sizes[-1] <= 4
            letters = letters[:-3] + "YXC" if channels_last else letters.replace("S", "C", 1)
        return self._guess(list(letters), sizes), not set(letters) <= set("TCZYX")

    def _guess(self, letters: list[str], sizes: list[int]) -> str:
        """A short axis is channels, if any are needed. The rest are T and then Z; a lone one is Z."""
        unnamed = [at for at, letter in enumerate(letters) if letter not in "TCZYX"]
        free = [letter for letter in ("Z" if self.fixed else "TZ") if letter not in letters]
        after_time = unnamed[1:] if len(unnamed) == 3 else unnamed
        short = [at for at in after_time if sizes[at] <= MOST_CHANNELS and "C" not in letters]
        if short and (self.channels or len(unnamed) > len(free)):
            unnamed.remove(channel := min(short, key=sizes.__getitem__))
            letters[channel], short = "C", []
        frames_first = self.like or (self.movie and short == unnamed[:1])
        if len(unnamed) > len(free) or (len(unnamed) == 2 and short and not frames_first):
            raise EmbryoDBError(
                f"its shape is {tuple(sizes)}, and it does not say which axis is which. Name them from T, C, "
                "Z, Y and X, as in --axes CZYX."
            )
        for at, letter in zip(unnamed, free if self.movie else free[-len(unnamed) :], strict=False):
            letters[at] = letter
        return "".join(letters)


def _of_long_axes(letters: str, shape: Sequence[int]) -> str:
    return "".join(letter for letter, size in zip(letters, shape, strict=True) if size > 1)

"""What the user's options say about an image's axes, for files that do not say it themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

from embryodb.errors import EmbryoDBError

MOST_CHANNELS = 6  # an unnamed axis that is longer than this is not taken for channels


@dataclass(frozen=True)
class Hints:
    axes: str | None = None  # such as "TZYX"; overrides the file
    series: int | None = None  # which of a file's images, from 0
    fixed: bool = False  # there is one frame
    movie: bool = False  # there are several
    channels: bool = False  # a channel was asked for
    like: tuple[int, ...] | None = None  # for masks: their image's shape as T, Z, Y, X

    def pick(self, names: Sequence[str]) -> int:
        """The index of the chosen one among a file's images."""
        if self.series is None and len(names) == 1:
            return 0
        if self.series is None or not 0 <= self.series < len(names):
            choices = ", ".join(f"{index} ({name})" for index, name in enumerate(names[:20]))
            raise EmbryoDBError(f"it holds {len(names)} images. Choose one with --series: {choices}.")
        return self.series

    def name_axes(self, stated: str, shape: Sequence[int]) -> tuple[str, bool]:
        """Letters of TCZYX for the axes that are longer than 1, and whether they are a guess.

        In `stated`, S stands for colour samples, and any letter outside TCZYX for an unnamed axis.
        """
        sizes = [size for size in shape if size > 1]
        letters = [letter for letter, size in zip(stated, shape, strict=True) if size > 1]
        shown = " x ".join(map(str, sizes))
        if self.axes is not None:
            given = self.axes.upper()
            if len(given) == len(shape):
                given = "".join(letter for letter, size in zip(given, shape, strict=True) if size > 1)
            if len(given) != len(sizes) or len(set(given) & set("TCZYX")) != len(given):
                raise EmbryoDBError(
                    f"--axes {self.axes} does not fit its shape, {shown}. Give a different one of the "
                    "letters T, C, Z, Y and X for each axis."
                )
            return given, False
        if self.like is not None:
            fitting = {letter: size for letter, size in zip("TZYX", self.like, strict=True) if size > 1}
            if list(fitting.values()) == sizes and sorted(letters) != sorted(fitting):
                return "".join(fitting), False
        if letters[-2:] == ["Y", "X"] and len(letters) > 2 and letters[-3] == "Q" and sizes[-1] <= 4:
            letters[-3:] = "YXC"  # channels were saved last
        if "S" in letters and "C" not in letters:
            letters[letters.index("S")] = "C"
        unnamed = [at for at, letter in enumerate(letters) if letter not in "TCZYX"]
        guessed = bool(unnamed)
        free = [letter for letter in "TZ"[self.fixed :] if letter not in letters]
        short = [at for at in unnamed[len(unnamed) == 3 :] if sizes[at] <= MOST_CHANNELS]
        if short and "C" not in letters and (self.channels or len(unnamed) > len(free)):
            unnamed.remove(channel := min(short, key=sizes.__getitem__))
            letters[channel], short = "C", []
        doubtful = (
            len(unnamed) == 2 and short and "C" not in letters and not (self.movie and short == unnamed[:1])
        )
        if len(unnamed) > len(free) or doubtful:
            example = "TCZ"[: len(sizes) - 2] if len(sizes) != 4 else "CZYX or TZ"
            raise EmbryoDBError(
                f"its shape is {shown}, and it does not say which axis is which. Name them, as in "
                f"--axes {example}YX."
            )
        for at, letter in zip(
            unnamed, free if self.movie else free[len(free) - len(unnamed) :], strict=False
        ):
            letters[at] = letter
        return "".join(letters), guessed

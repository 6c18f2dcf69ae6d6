"""Units as people and programs write them, in micrometres and minutes."""

import re
import unicodedata

from embryodb.core.errors import EmbryoDBError


def _spellings(*rows: tuple[float, str]) -> dict[str, float]:
    return {word: factor for factor, words in rows for word in words.split()}


LENGTHS = _spellings(
    (1e-4, "å angstrom"),
    (1e-3, "nm nanometer nanometre"),
    (1.0, "um ?m micron micrometer micrometre mikrometer"),
    (1e3, "mm millimeter millimetre"),
    (1e4, "cm centimeter centimetre"),
    (1e6, "m meter metre"),
)
DURATIONS = _spellings(
    (1 / 60_000, "ms msec millisecond"),
    (1 / 60, "s sec second"),
    (1.0, "m min minute mpf"),
    (60.0, "h hr hour hpf"),
    (1440.0, "d day dpf"),
)
VOXELS = frozenset({"px", "pixel", "voxel", "vox", "plane", "slice"})


def unit_word(unit: str | None) -> str:
    """A unit in the spelling of the tables above: `(Microns)` gives `micron`, and `µm` gives `um`."""
    word = unicodedata.normalize("NFKC", unit or "").lower().strip(" ()[].")
    word = re.sub("\u03bc|\ufffd|\\\\u00b5", "u", word)
    return word.removesuffix("s") if len(word) > 2 else word


def micrometres(unit: str | None) -> float | None:
    """How many micrometres a unit is. None for pixels, no unit or an unknown one."""
    return LENGTHS.get(unit_word(unit))


def minutes(unit: str | None) -> float | None:
    """How many minutes a unit is. None for frames, no unit or an unknown one."""
    return DURATIONS.get(unit_word(unit))


def is_unit(word: str) -> bool:
    """Whether a word is in brackets, or names a length or a duration."""
    return word.startswith(("(", "[")) or unit_word(word) in {*LENGTHS, *DURATIONS, *VOXELS}


def parse_minutes(value: str | float, what: str) -> float:
    """Minutes from `90`, `16h`, `1,5 h`, `16 hpf`, `1h30min` or `1:30:00`. `what` names it in an error."""
    text = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", str(value).strip().lower())  # 1 200
    if re.fullmatch(r"[1-9]\d?\d?,\d{3}\s*([ms][a-z]*)?", text):
        raise EmbryoDBError(
            f"{what}: the comma in '{value}' could be read two ways. Use a point, or no mark."
        )
    text = text.replace(",", ".")
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return int(clock[1]) * 60 + int(clock[2]) + int(clock[3]) / 60
    part = r"((?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d\d?)?)\s*([a-z]+|$)\s*"
    if re.fullmatch(f"-?(?:{part})+", text):
        parts = [(float(number), minutes(unit or "min")) for number, unit in re.findall(part, text)]
        if all(factor for _, factor in parts):
            total = sum(number * factor for number, factor in parts if factor)
            return -total if text.startswith("-") else total
    raise EmbryoDBError(f"{what}: '{value}' is not a time. Give minutes, or a time such as 90s or 16h.")

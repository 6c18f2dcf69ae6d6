"""A quicker start for commands."""

import sys


class _NoPandas:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)


def spare_pandas() -> None:
    """Keep Arrow from importing pandas, a quarter of a short command's time, just to see if an array is a Series.

    Arrow looks once, and imports it later if asked for a DataFrame. This is for a process of our own, as Arrow then
    takes a Series for a plain sequence.
    """
    if (arrow := sys.modules.get("pyarrow")) and "pandas" not in sys.modules:
        sys.meta_path.insert(0, _NoPandas)
        try:
            arrow.array([])
        finally:
            sys.meta_path.remove(_NoPandas)

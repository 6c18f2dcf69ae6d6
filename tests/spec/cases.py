"""Each topic of the format adds to the general tests in a file `cases_TOPIC.py` beside this one.

`ROWS`: statements that give its tables valid rows, on top of those of the version 1 atlas.
`BREAKS`: for each rule of its own, as "table.rule", statements that break it.
`ARGUMENTS`: for a macro, the SQL literal of each parameter that the usual ones do not suit.
"""

import runpy
from functools import cache
from pathlib import Path


@cache
def gathered(name):
    """The entries of one of those lists, or the items of one of those dictionaries, from every topic."""
    found = [runpy.run_path(path).get(name, []) for path in sorted(Path(__file__).parent.glob("cases_*.py"))]
    return [entry for one in found for entry in (one.items() if isinstance(one, dict) else one)]

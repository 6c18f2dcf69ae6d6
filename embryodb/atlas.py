"""An open atlas: one snapshot to query, and the way to commit to it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from embryodb.core.errors import EmbryoDBError
from embryodb.query.catalog import Catalog, script
from embryodb.query.session import Parameters, Session, user_errors
from embryodb.store.snapshot import Snapshot, open_snapshot

if TYPE_CHECKING:
    import networkx as nx
    import xarray as xr

    from embryodb.core.lineage import Lineage
    from embryodb.query.overview import Info
    from embryodb.store.transaction import Transaction


class Atlas:
    """An atlas as it was when opened. Others' commits, `compact` and `gc` do not change what it shows.

    `refresh` moves it to the latest commit, as does a stage that is given this object.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        commit: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._storage_options = storage_options
        self.snapshot = self._open(os.fspath(location), commit)

    def _open(self, location: str, commit: int | None = None) -> Snapshot:
        if not _is_url(location):
            return open_snapshot(location, commit)
        if commit is not None:
            raise EmbryoDBError(f"{location} is remote, so only its latest commit can be opened.")
        from embryodb.store.remote import open_remote

        return open_remote(location, self._storage_options)

    def refresh(self) -> None:
        """Move to the latest commit. Lazy relations that were made before keep their own."""
        self.snapshot = self._open(self.snapshot.root)
        self.__dict__.pop("_session", None)

    def close(self) -> None:
        """Release its files, so that `gc` may delete them. Leaving a `with` block does so too."""
        if session := self.__dict__.pop("_session", None):
            session.connection.close()
        self.snapshot.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        snapshot = self.snapshot
        return f"<Atlas {snapshot.root}: {len(snapshot.specimens)} specimens, commit {snapshot.manifest['commit']}>"

    def _repr_html_(self) -> str:
        return self.overview()._repr_html_()

    def overview(self) -> "Info":
        """The specimens and tables, as a notebook shows them."""
        from embryodb.query.overview import overview

        return overview(self._session, self.snapshot)

    @cached_property
    def _session(self) -> Session:
        return Session(self.snapshot)

    @property
    def specimens(self) -> list[str]:
        """The specimens' names."""
        return list(self.snapshot.specimens)

    def sql(
        self,
        query: str,
        parameters: Parameters = None,
        *,
        output: Literal["pandas", "arrow", "relation"] = "pandas",
        tables: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run a query.

        Args:
            query: DuckDB SQL over the atlas's tables and macros.
            parameters: Values for `?` as a list, or for `$name` as a dictionary.
            output: A pandas DataFrame, an Arrow table, or a lazy DuckDB relation.
            tables: Your own DataFrames or Arrow tables, by the names that the query calls them. They stay known
                until `refresh`, and are never stored.
        """
        if output not in ("pandas", "arrow", "relation"):
            raise EmbryoDBError(f"output must be pandas, arrow or relation, not {output!r}.")
        with user_errors():
            for name, table in (tables or {}).items():
                if name.lower() in Catalog(self.snapshot.manifest).public or name.startswith("_"):
                    raise EmbryoDBError(f"The atlas itself uses the name {name}. Give your table another.")
                self._session.connection.register(name, table)
            relation = self._session.relation(query, parameters)
            if output == "relation":
                return relation
            return relation.df() if output == "pandas" else relation.to_arrow_table()

    def lineage(self, specimen: str) -> "Lineage":
        """A specimen's nuclei, cells and features as arrays."""
        from embryodb.store.specimens import read_lineage

        lineage = read_lineage(self.snapshot, specimen, features=True)
        # To save memory, `name` may be the array `given_name`, which a change by the caller must not reach.
        return replace(lineage, cells=replace(lineage.cells, name=lineage.cells.name.copy()))

    def to_xarray(self, specimen: str) -> "xr.Dataset":
        """A specimen along the dimensions `nucleus`, `cell`, `frame`, `axis` and `gene`.

        `sel(name="ABa")` selects a cell, and `sel(nucleus_name="ABa")` its nuclei.
        """
        from embryodb.query.conversion import to_xarray

        return to_xarray(self._session, self.snapshot, specimen)

    def to_networkx(
        self, specimen: str, *, nodes: Literal["cells", "names", "nuclei"] = "cells"
    ) -> "nx.DiGraph":
        """A specimen's lineage as a directed graph, with the columns of `cells` or `nuclei` as attributes.

        Args:
            nodes: Cells by number; cells by name, where they have one of their own; or nuclei by id.
        """
        from embryodb.query.conversion import to_networkx

        return to_networkx(self._session, self.snapshot.require(specimen), nodes)


AtlasLike = Atlas | str | os.PathLike[str]


def open(
    atlas: AtlasLike, *, commit: int | None = None, storage_options: Mapping[str, Any] | None = None
) -> Atlas:
    """Open an atlas from a folder, or read-only from a URL. An open atlas is given back as it is.

    Args:
        commit: An earlier commit to open in place of the latest.
        storage_options: For fsspec, such as an S3 endpoint or keys.
    """
    return atlas if isinstance(atlas, Atlas) else Atlas(atlas, commit=commit, storage_options=storage_options)


@contextmanager
def transaction(
    atlas: AtlasLike,
    stage: str,
    parameters: Mapping[str, object],
    *,
    seed: int | None = None,
    create: bool = False,
) -> Iterator["Transaction"]:
    """Change an atlas, starting from its latest commit. Leaving the block without an error commits."""
    from embryodb.store.transaction import Transaction

    with Transaction(folder_of(atlas), stage, parameters, script=script, seed=seed, create=create) as begun:
        yield begun
    if isinstance(atlas, Atlas):
        atlas.refresh()


def folder_of(atlas: AtlasLike) -> Path:
    """The folder of an atlas that is to be changed."""
    location = atlas.snapshot.root if isinstance(atlas, Atlas) else os.fspath(atlas)
    if _is_url(location):
        raise EmbryoDBError(f"{location} is remote, and so read-only. Change a local copy and upload it.")
    return Path(location).expanduser().resolve()


def _is_url(location: str) -> bool:
    return "://" in location

"""Random sequences of commands never change what an atlas means.

After each command, curation is on the same nuclei, and the same command again changes nothing. At the end, the results
are those of a fresh atlas that is built from the final inputs.
"""

import copy
import os
import random
from dataclasses import dataclass, field

import pandas as pd
import pytest

import embryodb
from embryodb.formats.tables.nuclei import write_csv
from embryodb.simulate import fix, make_genes, make_individual, make_species
from tests.toys import assert_valid, rows

SEEDS = range(int(os.environ.get("EMBRYODB_SEQUENCES", 2)))
STEPS = 16
STUDY = """
[[specimen]]
file = ["e0.csv", "e1.csv"]
[[specimen]]
file = "s0.csv"
fixed = true
gene = "gene1"
"""
BY_HAND = {"e2": {}, "e3": {}, "s1": {"fixed": True, "gene": "gene1"}}
NUCLEUS = "FROM nuclei JOIN cells USING (specimen, cell) WHERE specimen = ? AND frame = ? AND x = ?::FLOAT"
RESULTS = [
    "SELECT frame, time, x, y, z FROM nuclei WHERE specimen = 'canonical'",
    """SELECT m.specimen, n.frame, n.x, t.x, m.probability FROM matches m JOIN nuclei n USING (specimen, cell)
    JOIN (SELECT cell, arg_min(x, frame) AS x FROM nuclei WHERE specimen = 'canonical' GROUP BY cell) t
    ON t.cell = m.target_cell WHERE rank = 1""",
    "SELECT n.frame, n.x, state, probability FROM expression_states JOIN nuclei n USING (specimen, nucleus)",
]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder, species = tmp_path_factory.mktemp("embryos"), make_species(1, cells=40, founders=10)
    genes = make_genes(species, 1, origins=3)
    lineages = {f"e{seed}": make_individual(species, seed, frame_minutes=20).lineage for seed in range(4)}
    for seed in range(2):
        stained = make_individual(species, 9 + seed, genes=genes)
        lineages[f"s{seed}"] = fix(stained, 0.9 * species.duration, seed).lineage
    for name, lineage in lineages.items():
        write_csv(lineage, folder / f"{name}.csv")
    return {
        name: pd.read_csv(folder / f"{name}.csv").drop(columns="name", errors="ignore") for name in lineages
    }


@dataclass
class Said:
    """What the user has told the atlas. A nucleus is its specimen, frame and x."""

    labels: dict = field(default_factory=dict)  # by specimen: the options of `annotate`
    names: dict = field(default_factory=dict)  # by nucleus, in its own specimen
    canonical_names: dict = field(default_factory=dict)  # by a nucleus of e0
    states: dict = field(default_factory=dict)  # likewise
    cuts: set = field(default_factory=set)  # nuclei whose link was forbidden
    files: dict = field(default_factory=dict)  # the table that each specimen was imported from


class User:
    def __init__(self, folder, tables, seed):
        self.folder, self.atlas, self.tables = folder, folder / "study.atlas", tables
        self.random, self.said, self.history, self.log = random.Random(seed), Said(), {}, []
        self.on_disk = {name: self.renumbered(name) for name in ("e0", "e1", "s0")}
        (folder / "study.toml").write_text(STUDY)

    @property
    def manifest(self):
        return embryodb.open(self.atlas).snapshot.manifest

    @property
    def specimens(self):
        return embryodb.open(self.atlas).specimens

    def renumbered(self, name):
        """Write a specimen's file with other ids."""
        table = self.tables[name].copy()
        ids = dict(zip(table["id"], self.random.sample(range(len(table)), len(table)), strict=True))
        for column in {"id", "parent_id"} & set(table):
            table[column] = table[column].map(ids).astype("Int64")
        table.to_csv(self.folder / f"{name}.csv", index=False)
        return table

    def twice(self, command, *arguments, **options):
        self.log.append(f"{command.__name__} {arguments} {options}")
        report = command(*arguments, **options)
        assert not getattr(report, "failed", None), report
        after = self.manifest
        command(*arguments, **options)
        assert self.manifest == after, "the same command again changed the atlas"

    def curate(self, atlas, specimen, kind, text):
        (file := self.folder / "curated.csv").write_text(text)
        self.twice(embryodb.curate, atlas, specimen, **{kind: file})

    def pick(self, specimen):
        """The middle nucleus of a cell that has several, and no curated name."""
        query = """SELECT specimen, list((frame, x::DOUBLE) ORDER BY frame)[count(*) // 2 + 1]
            FROM nuclei JOIN cells USING (specimen, cell) WHERE specimen = ? AND given_name IS NULL
            AND NOT coalesce(name LIKE 'N%', false) GROUP BY specimen, cell HAVING count(*) > 2 ORDER BY ALL"""
        name, (frame, x) = self.random.choice(rows(self.atlas, query, specimen))
        return name, frame, x

    def of(self, atlas, column, nucleus):
        return rows(atlas, f"SELECT {column} {NUCLEUS}", *nucleus)[0][0]

    def movie(self):
        return self.random.choice([name for name in self.specimens if name.startswith("e")])

    # The commands. One that cannot be given now does nothing.

    def do_run(self):
        name = self.random.choice(list(self.on_disk))
        self.on_disk[name] = self.renumbered(name)
        self.twice(embryodb.run, self.folder / "study.toml")
        self.said.files |= self.on_disk

    def do_import(self):
        name = self.random.choice(list(BY_HAND))
        self.said.files[name] = self.renumbered(name)
        self.twice(embryodb.import_, self.atlas, self.folder / f"{name}.csv", replace=True, **BY_HAND[name])

    def do_remove(self):
        if names := [name for name in self.specimens if name in (*BY_HAND, "canonical")]:
            self.log.append(f"remove {(name := self.random.choice(names))}")
            embryodb.remove(self.atlas, name)
            self.said.labels.pop(name, None)

    def do_annotate(self):
        name, choice = self.movie(), self.random.choice
        options = [{"temperature": choice([18, 20])}, {"start_time": choice([0, 100])}, {"replicate": "r"}]
        options = choice(options + [{"role": "compared"}] * 2 * (name in BY_HAND))
        self.twice(embryodb.annotate, self.atlas, name, **options)
        self.said.labels.setdefault(name, {}).update(options)

    def do_name(self):
        nucleus, name = self.pick(self.movie()), f"N{len(self.log)}"
        self.curate(
            self.atlas, nucleus[0], "names", f"id,name\n{self.of(self.atlas, 'source_id', nucleus)},{name}"
        )
        self.said.names[nucleus] = name

    def do_cut(self):
        if (name := self.movie()) != "e0":
            self.said.cuts.add(nucleus := self.pick(name))
            self.cut(self.atlas, nucleus)

    def cut(self, atlas, nucleus):
        query = "SELECT source, target FROM links WHERE specimen = ? AND target = ?"
        for source, target in rows(atlas, query, nucleus[0], self.of(atlas, "nucleus", nucleus)):
            self.curate(atlas, nucleus[0], "links", f"source,target,linked\n{source},{target},no")

    def do_curate_canonical(self):
        self.do_pool()
        nucleus, name = self.pick("e0"), f"N{len(self.log)}"
        word = self.of(self.atlas, "name", nucleus)
        self.curate(self.atlas, "canonical", "states", f"cell,gene,state\n{word},gene1,on")
        self.curate(self.atlas, "canonical", "names", f"cell,name\n{word},{name}")
        self.said.canonical_names[nucleus], self.said.states[nucleus] = name, 1

    def do_pool(self):
        self.twice(embryodb.pool, self.atlas)

    def do_register(self):
        if "canonical" in self.specimens:
            self.twice(embryodb.register, self.atlas)

    def do_express(self):
        if rows(self.atlas, "FROM matches WHERE specimen LIKE 's%' LIMIT 1"):
            self.twice(embryodb.express, self.atlas)

    def do_compact(self):
        self.twice(embryodb.compact, self.atlas)

    def do_undo(self):
        self.log.append(f"undo {(commit := self.random.choice(list(self.history)[-3:]))}")
        embryodb.undo(self.atlas, to=commit)
        self.said = copy.deepcopy(self.history[commit])

    def check(self):
        self.history[self.manifest["commit"]] = copy.deepcopy(self.said)
        present = self.specimens
        names = {nucleus: name for nucleus, name in self.said.names.items() if nucleus[0] in present}
        assert {nucleus: self.of(self.atlas, "given_name", nucleus) for nucleus in names} == names
        assert len(rows(self.atlas, "FROM cells WHERE given_name NOT NULL AND specimen LIKE 'e%'")) == len(
            names
        )
        for nucleus in (nucleus for nucleus in self.said.cuts if nucleus[0] in present):
            assert self.of(self.atlas, "parent IS NULL AND frame = first_frame", nucleus)
        if "canonical" in present:
            for nucleus, name in self.said.canonical_names.items():
                assert self.of(self.atlas, "name", nucleus) == name
            averaged = {name for (name,) in rows(self.atlas, "SELECT specimen FROM members WHERE averaged")}
            assert not [name for name in averaged if "role" in self.said.labels.get(name, ())]

    def fresh(self):
        """An atlas of the same final inputs, made in one go."""
        atlas, present = self.folder / "fresh.atlas", sorted(set(self.specimens) - {"canonical"})
        for name in present:
            self.said.files[name].to_csv(file := self.folder / f"{name}.csv", index=False)
            embryodb.import_(atlas, file, **(BY_HAND["s1"] if name.startswith("s") else {}))
            if labels := self.said.labels.get(name):
                embryodb.annotate(atlas, name, **labels)
        for nucleus in (nucleus for nucleus in self.said.cuts if nucleus[0] in present):
            self.cut(atlas, nucleus)
        for nucleus, name in self.said.names.items():
            if nucleus[0] in present:
                self.curate(
                    atlas, nucleus[0], "names", f"id,name\n{self.of(atlas, 'source_id', nucleus)},{name}"
                )
        embryodb.pool(atlas)
        for nucleus in self.said.states:
            self.curate(
                atlas, "canonical", "states", f"cell,gene,state\n{self.of(atlas, 'name', nucleus)},gene1,on"
            )
        embryodb.register(atlas)
        embryodb.express(atlas)
        return atlas


@pytest.mark.parametrize("seed", SEEDS)
def test_no_sequence_of_commands_changes_the_meaning(tmp_path, tables, seed):
    user = User(tmp_path, tables, seed)
    commands = [name for name in vars(User) if name.startswith("do_")] + ["do_import"] * 2
    steps = user.random.sample(commands, len(commands)) + user.random.choices(
        commands, k=STEPS - len(commands)
    )
    try:
        for step in ("do_run", "do_import", *steps, "do_pool", "do_register", "do_express"):
            getattr(user, step)()
            user.check()
        assert_valid(user.atlas)
        fresh = user.fresh()
        for query in RESULTS:
            lived, made = (
                pd.DataFrame(rows(atlas, f"FROM ({query}) ORDER BY ALL")) for atlas in (user.atlas, fresh)
            )
            assert len(lived)
            pd.testing.assert_frame_equal(lived, made, atol=1e-4)
    finally:
        print(*user.log, sep="\n")  # pytest shows it if the test fails

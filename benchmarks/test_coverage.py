"""The benchmarks leave nothing untimed, and their list of gaps can be worked out."""

from benchmarks import gaps, study
from embryodb.cli import COMMANDS

ON_THEIR_OWN_PAGES = {"import", "segment", "track", "pool", "register", "express", "map-scrna", "train match"}
ON_THEIR_OWN_PAGES |= {"view", "sql", "demo", "run"}


def test_every_command_is_timed():
    timed = {*ON_THEIR_OWN_PAGES, *map(study.name_of, study.JOBS), *(job.split()[0] for job in study.JOBS)}
    assert set(COMMANDS) <= timed


def test_every_macro_gets_its_arguments():
    assert dict(study.queries(100))["expressing"] == "FROM expressing('canonical', 'gene1', 100)"


def test_the_gaps_follow_from_the_published_tables():
    for section in (gaps.speed_peers, gaps.speed_floors, gaps.speed_growth):
        ratios = [row[0] for row in section()][1:]
        assert len(ratios) > 5 and ratios == sorted(ratios, reverse=True) and ratios[-1] > 0

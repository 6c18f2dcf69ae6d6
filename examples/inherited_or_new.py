"""Are the cells that express a gene late the progeny of those that expressed it early, or did they switch it on?

    embryodb demo demo.atlas
    python examples/inherited_or_new.py demo.atlas

It works on any atlas in which `express` has run on genes with stains at two stages.
"""

import sys

import embryodb

atlas = embryodb.open(sys.argv[1])

# The question needs believable stains at both ends. Their times are on the target's own clock.
questions = atlas.sql("""
    SELECT target, gene, min(first_time) AS earlier, max(last_time) AS later FROM gene_coverage
    WHERE n_stains > 0 AND n_used > 0 GROUP BY ALL HAVING count(*) > 1 ORDER BY ALL""")

for target, gene, earlier, later in questions.itertuples(index=False):
    print(
        f"\n{gene} in {target}: cells that are on at {later:.0f} min, and their ancestors at {earlier:.0f} min"
    )
    origins = atlas.sql(
        """SELECT origin, count(*) AS cells, count(DISTINCT ancestor) AS ancestors,
            round(avg(probability), 2) AS mean_probability
        FROM expression_origin(?, ?, ?, ?) GROUP BY origin ORDER BY origin""",
        [target, gene, earlier, later],
    )
    print(origins.to_string(index=False))

    # Stains only bracket an onset. One more, at the right time, narrows it most.
    best = embryodb.suggest(atlas, gene=gene, on=target).ranked[0]
    print(
        f"A stain at {best.time:.0f} min would remove {best.expected_drop:.0%} of the remaining uncertainty."
    )

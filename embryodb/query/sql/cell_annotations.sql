-- What is known of each cell: `key`, `value`, and the `share` of its terminal descendants that have that value.
-- For a key that it lacks, a canonical specimen has the mean of its members, and any other that of its best match.
-- `probability` is that of the match, and otherwise 1.
CREATE OR REPLACE TEMP VIEW cell_annotations AS
WITH said AS MATERIALIZED (FROM _stored_annotations()),
own AS MATERIALIZED (
    FROM said UNION ALL FROM _stored_reference_annotations() ANTI JOIN said USING (specimen, cell, key)
), best AS MATERIALIZED (
    SELECT m.specimen, m.cell, m.target, m.target_cell, m.probability FROM _stored_matches() m WHERE m.rank = 1
), votes AS (
    SELECT m.target, m.target_cell, a.*, sum(a.share) OVER (PARTITION BY m.target, m.target_cell, a.key, a.value) AS total,
        count(DISTINCT (a.specimen, a.cell)) OVER (PARTITION BY m.target, m.target_cell, a.key) AS voters
    FROM best m JOIN own a USING (specimen, cell) SEMI JOIN _members() USING (specimen, target)
), known AS MATERIALIZED (
    FROM own UNION ALL
    SELECT DISTINCT ON (target, target_cell, key, value) target, target_cell, key, value, (total / voters)::FLOAT
    FROM votes v ANTI JOIN own ON own.specimen = v.target AND own.cell = v.target_cell AND own.key = v.key
), lent AS (
    SELECT m.specimen, m.cell, a.key, a.value, a.share, m.probability
    FROM best m JOIN known a ON a.specimen = m.target AND a.cell = m.target_cell
    ANTI JOIN known mine ON mine.specimen = m.specimen AND mine.cell = m.cell AND mine.key = a.key
    QUALIFY rank() OVER (PARTITION BY m.specimen, m.cell, a.key ORDER BY m.probability DESC, m.target) = 1
)
SELECT a.specimen, a.cell, c.name, a.key, a.value, a.share, a.probability
FROM (SELECT *, 1.0::DOUBLE AS probability FROM known UNION ALL FROM lent) a JOIN _cells() c USING (specimen, cell);

-- Where and when a gene comes on: each nucleus that is on, and whose predecessor is off or was not tracked.
-- `earliest` and `latest` are the nearest times with evidence, between which the true onset may lie.
CREATE OR REPLACE TEMP MACRO onsets(specimen, gene) AS TABLE
WITH asked AS (SELECT _gene_fault(specimen, gene) AS fault),
spans AS MATERIALIZED (FROM _stored_expression_spans(specimen, gene)),
unknown AS (SELECT _dispute_fault(s) AS fault FROM spans s),
sources AS (FROM _stored_expression_sources(specimen, gene)),
named AS MATERIALIZED (FROM _cells(specimen)),
clock AS (FROM _stored_frames(specimen)),
lit AS MATERIALIZED (
    SELECT s.cell, max(s.probability) AS peak, max(s.last_frame) AS last_frame
    FROM spans s WHERE s.state = 1 GROUP BY s.cell
), turns AS (
    SELECT s.*, lag(s.state) OVER (PARTITION BY s.cell ORDER BY s.first_frame) AS before
    FROM spans s SEMI JOIN lit ON lit.cell = s.cell
), begun AS MATERIALIZED (
    SELECT t.specimen, t.gene, t.cell, c.name, t.first_frame AS frame, f.time, t.evidence, c.subtree_end,
        c.parent IS NULL AND t.before IS NULL AS from_start
    FROM turns t JOIN named c ON c.cell = t.cell JOIN clock f ON f.frame = t.first_frame
    LEFT JOIN named mother ON mother.cell = c.parent LEFT JOIN lit ON lit.cell = c.parent
    WHERE t.state = 1 AND coalesce(t.before = 0, lit.last_frame IS DISTINCT FROM coalesce(mother.last_frame, -2 ** 31))
), clones AS (
    SELECT b.cell, max(lit.peak) AS probability, count(DISTINCT lit.cell) AS cells_on
    FROM (SELECT b.cell, unnest(range(b.cell, b.subtree_end)) AS member FROM begun b) b
    JOIN lit ON lit.cell = b.member GROUP BY b.cell
), brackets AS (
    SELECT b.frame, max(least(e.last_time, b.time)) FILTER (e.first_time < b.time) AS earliest,
        min(greatest(e.first_time, b.time)) FILTER (e.last_time >= b.time) AS latest
    FROM (SELECT DISTINCT b.frame, b.time FROM begun b) b, sources e
    WHERE e.status IN ('confirmed', 'unconfirmed') GROUP BY b.frame
)
FROM (
    SELECT b.specimen, b.gene, b.cell, b.name, b.frame, b.time, clones.probability, b.evidence, clones.cells_on,
        CASE WHEN NOT b.from_start THEN brackets.earliest END AS earliest, brackets.latest
    FROM begun b JOIN clones ON clones.cell = b.cell LEFT JOIN brackets ON brackets.frame = b.frame
    UNION ALL BY NAME FROM _refuse('asked')
    UNION ALL BY NAME FROM _refuse('unknown')
) found ORDER BY found.time, found.cell OFFSET 0;

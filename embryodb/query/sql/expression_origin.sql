-- For each cell that is on at `later`: was its ancestor on at `earlier`? `origin` is inherited or new, with its
-- `probability`, or undetermined where either time lacks evidence. Other columns: specimen, gene, cell, name, ancestor,
-- ancestor_name, probability_on, probability_inherited.
CREATE OR REPLACE TEMP MACRO expression_origin(specimen, gene, earlier, later) AS TABLE
WITH early AS MATERIALIZED (FROM _frame(specimen, earlier)),
late AS MATERIALIZED (FROM _frame(specimen, later)),
now AS MATERIALIZED (FROM _states_at(specimen, gene, later)),
spans AS (FROM _stored_expression_spans(specimen, gene)),
sources AS (FROM _stored_expression_sources(specimen, gene)),
named AS MATERIALIZED (FROM _cells(specimen)),
disorder AS (
    SELECT CASE WHEN early.frame >= late.frame THEN
        concat('The earlier time, ', early.time, ' min, must be in a frame before the later, ', late.time, ' min.')
    END AS fault FROM early, late
), stages AS (
    SELECT count(*) FILTER (early.time BETWEEN e.first_time - e.margin AND e.last_time + e.margin) > 0 AS early_seen,
        count(*) FILTER (late.time BETWEEN e.first_time - e.margin AND e.last_time + e.margin) > 0 AS late_seen
    FROM sources e, early, late WHERE e.status IN ('confirmed', 'unconfirmed')
), forebears AS (
    SELECT clone.cell, max(clone.ancestor) AS ancestor FROM (
        SELECT unnest(range(c.cell, c.subtree_end)) AS cell, c.cell AS ancestor
        FROM named c, early WHERE c.first_frame <= early.frame
    ) clone GROUP BY clone.cell
), before AS (
    SELECT s.cell, s.probability, s.evidence, _decay_at(s, early.frame) AS decay
    FROM spans s, early WHERE s.first_frame <= early.frame
    QUALIFY s.first_frame = max(s.first_frame) OVER (PARTITION BY s.cell)
), joint AS (
    -- With a and d the chances that ancestor and descendant are on, and s = P(d on | a on) - P(d on | a off),
    -- the joint posterior has P(a off, d on) = (1 - a) (d - a s).
    SELECT d.specimen, d.gene, d.cell, d.name, a.cell AS ancestor, c.name AS ancestor_name,
        d.probability AS probability_on,
        CASE WHEN a.cell IS NOT NULL THEN round(least(1, a.probability / d.probability,
            a.probability * (1 + (1 - a.probability) * exp(a.decay - d.decay) / d.probability)), 3)
        END AS probability_inherited,
        (a.evidence IN ('observed', 'curated') OR a.evidence = 'inferred' AND stages.early_seen)
            AND (d.evidence IN ('observed', 'curated') OR d.evidence = 'inferred' AND stages.late_seen) AS determined
    FROM stages, now d LEFT JOIN forebears f ON f.cell = d.cell
    LEFT JOIN before a ON a.cell = f.ancestor LEFT JOIN named c ON c.cell = a.cell
    WHERE d.state = 1
)
FROM (
    SELECT j.specimen, j.gene, j.cell, j.name,
        CASE WHEN j.determined IS NOT true THEN 'undetermined'
            WHEN j.probability_inherited >= 0.5 THEN 'inherited' ELSE 'new' END AS origin,
        CASE WHEN j.determined THEN
            greatest(j.probability_inherited, round(1 - j.probability_inherited, 3)) END AS probability,
        j.ancestor, j.ancestor_name, j.probability_on, j.probability_inherited
    FROM joint j
    UNION ALL BY NAME SELECT now.specimen FROM now WHERE now.cell IS NULL
    UNION ALL BY NAME FROM _refuse('early')
    UNION ALL BY NAME FROM _refuse('disorder')
) found ORDER BY found.cell OFFSET 0;

-- The variance of position in the frame nearest `time`, in square micrometres: `within` and `between` the founders' clones,
-- their `total`, and the `between_share`, with `n_cells` and `n_lineages`. `founders` lists cells by name or number; by default
-- they are the first generation that has four clones, as in `plot variance`.
CREATE OR REPLACE TEMP MACRO lineage_variance(specimen, time, founders := NULL) AS TABLE
WITH asked AS (SELECT specimen::VARCHAR AS _specimen),
at_frame AS MATERIALIZED (FROM _frame(specimen, time)),
alive AS MATERIALIZED (
    SELECT n.cell, n.x, n.y, n.z FROM _stored_nuclei(specimen) n JOIN at_frame ON n.frame = at_frame.frame
),
founded AS MATERIALIZED (FROM _founders(specimen, founders, 'alive')),
lineages AS MATERIALIZED (
    SELECT count(*) AS n, [avg(p.x), avg(p.y), avg(p.z)] AS mean,
        var_pop(p.x) + var_pop(p.y) + var_pop(p.z) AS variance
    FROM alive p JOIN founded ON founded.cell = p.cell GROUP BY founded.founder
)
FROM (
    SELECT _specimen AS specimen, at_frame.frame, at_frame.time, split.*
    FROM asked, at_frame, _variance_split('lineages') split
    UNION ALL BY NAME FROM _refuse('at_frame')
    UNION ALL BY NAME FROM _refuse('founded')
) OFFSET 0;

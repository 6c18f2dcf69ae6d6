-- A gene against volume and each numeric feature, such as the measures of shape that images give, in one frame.
-- One row for each `feature`: the numbers of cells that are on and off (`n_on`, `n_off`), its means in each (`mean_on`,
-- `mean_off`), and its `correlation` with the probability of being on. Cells without evidence are left out.
CREATE OR REPLACE TEMP MACRO expression_morphology(specimen, gene, time) AS TABLE
WITH asked AS (SELECT specimen::VARCHAR AS _specimen),
now AS MATERIALIZED (FROM _states_at(specimen, gene, time)),
wide AS (
    SELECT try_cast(COLUMNS(f.* EXCLUDE (specimen)) AS DOUBLE), f.nucleus AS _nucleus
    FROM features f JOIN asked ON f.specimen = _specimen SEMI JOIN now ON now.nucleus = f.nucleus
), sizes AS (
    SELECT now.nucleus AS _nucleus, 'volume' AS feature, now.volume::DOUBLE AS size FROM now
    UNION ALL BY NAME
    FROM (FROM wide UNPIVOT (size FOR feature IN (COLUMNS(* EXCLUDE (_nucleus))))) long
    WHERE long.feature <> 'nucleus' AND NOT starts_with(long.feature, 'enrichment_')
), shapeless AS (
    SELECT CASE WHEN count(*) = 0 THEN concat('Specimen ''', specimen,
        ''' has no volumes or numeric features at that time. Ask of one that has, after embryodb express --on it.')
    END AS fault FROM sizes z WHERE isfinite(z.size)
)
FROM (
    SELECT s.specimen, s.gene, z.feature,
        count(*) FILTER (s.state = 1) AS n_on, count(*) FILTER (s.state = 0) AS n_off,
        avg(z.size) FILTER (s.state = 1) AS mean_on, avg(z.size) FILTER (s.state = 0) AS mean_off,
        nullif(corr(z.size, s.probability), 'nan') AS correlation
    FROM now s JOIN sizes z ON z._nucleus = s.nucleus
    WHERE isfinite(z.size) AND s.evidence <> 'prior' GROUP BY ALL
    UNION ALL BY NAME FROM _refuse('shapeless')
) found ORDER BY found.feature OFFSET 0;

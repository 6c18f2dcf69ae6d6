-- The smallest clade that each sequenced cell belongs to with a probability of `at_least` (by default 0.5).
-- A cell that no clade holds so surely has no row. Columns: specimen, frame, barcode, cell and name (of the clade's
-- founder), generation, probability.
CREATE OR REPLACE TEMP MACRO scrna_clades(specimen, at_least := 0.5) AS TABLE
WITH asked AS MATERIALIZED (SELECT at_least::DOUBLE AS _least, _specimen_fault(specimen) AS fault),
tree AS MATERIALIZED (FROM _cells(specimen)),
posterior AS MATERIALIZED (
    SELECT p.frame, p.profile, unnest(p.cells) AS cell, unnest(p.probabilities) AS probability
    FROM _stored_scrna_posteriors(specimen) p
),
founders AS MATERIALIZED (
    SELECT d.cell, a.cell AS founder
    FROM (SELECT DISTINCT p.cell FROM posterior p) d JOIN tree a ON d.cell >= a.cell AND d.cell < a.subtree_end
),
clades AS (
    SELECT p.frame, p.profile, f.founder, least(sum(p.probability), 1) AS probability
    FROM posterior p JOIN founders f ON f.cell = p.cell GROUP BY ALL
),
smallest AS (
    SELECT k.frame, k.profile, t.cell, t.name, t.generation, k.probability
    FROM clades k JOIN tree t ON t.cell = k.founder WHERE k.probability >= (SELECT _least FROM asked) - 1e-6
    QUALIFY row_number() OVER (PARTITION BY k.frame, k.profile ORDER BY t.subtree_end - t.cell, -k.probability) = 1
)
FROM (
    SELECT s.specimen, s.frame, s.barcode, m.cell, m.name, m.generation, m.probability::FLOAT AS probability
    FROM _stored_scrna_cells(specimen) s JOIN smallest m ON m.frame = s.frame AND m.profile = s.profile
    UNION ALL BY NAME FROM _refuse('asked')
) OFFSET 0;

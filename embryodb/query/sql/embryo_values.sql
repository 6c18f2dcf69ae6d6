-- Each embryo's value behind a row of `differences`: comparison, condition, level, name, measure, gene, specimen,
-- is_control and value, which is in the unit of `mean`.
CREATE OR REPLACE TEMP VIEW embryo_values AS
SELECT * FROM (
    SELECT comparison, condition, v.level, v.name, v.measure, v.gene,
        unnest(c.specimens || c.controls) AS specimen,
        unnest(range(len(v.by_embryo))) >= len(c.specimens) AS is_control,
        unnest(v.by_embryo) AS value
    FROM difference_values v JOIN comparisons c USING (comparison, condition)
) WHERE value IS NOT NULL;

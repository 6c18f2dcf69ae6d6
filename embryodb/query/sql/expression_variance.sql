-- The variance of a gene in one frame, within and between founder lineages. `measure` is 'level', 'probability' or
-- 'state', or the specimen's own 'score' or 'value'.
-- By default it is the probability, or the score before `express` has run.
CREATE OR REPLACE TEMP MACRO expression_variance(specimen, gene, time, founders := NULL, measure := NULL) AS TABLE
WITH given AS (
    SELECT specimen::VARCHAR AS _specimen, gene::VARCHAR AS _gene, _gene_fault(specimen, gene) AS _no_states,
        getvariable('_files_expression_values')[md5(specimen) || md5(_spelling(gene))] IS NULL AS _no_values,
        getvariable('_files_expression_knots')[md5(specimen) || md5(_spelling(gene))] IS NULL AS _no_levels,
        coalesce(lower(measure::VARCHAR), if(_no_states IS NULL OR _no_values, 'probability', 'score')) AS _measure
), asked AS (
    SELECT *, CASE
        WHEN _measure IN ('probability', 'state') THEN _no_states
        WHEN _measure = 'level' THEN coalesce(_no_states, CASE WHEN _no_levels THEN concat('Specimen ''', _specimen,
            ''' has no levels of gene ''', _gene, '''. They need values whose replicates agree, and a new embryodb express.') END)
        WHEN _measure NOT IN ('score', 'value') THEN
            'The measure is ''level'', ''probability'', ''state'', ''score'' or ''value''.'
        WHEN _no_values THEN concat('Specimen ''', _specimen, ''' has no values of its own for gene ''', _gene, '''.')
    END AS fault FROM given
), at_frame AS MATERIALIZED (FROM _frame(specimen, time)),
spans AS (FROM _stored_expression_spans(specimen, gene)),
measured AS (FROM _stored_expression_values(specimen, gene)),
amounts AS (FROM _levels(specimen, gene)),
unknown AS (
    SELECT _dispute_fault(s) AS fault FROM spans s, at_frame, asked
    WHERE at_frame.frame BETWEEN s.first_frame AND s.last_frame AND _measure NOT IN ('score', 'value')
), levels AS MATERIALIZED (
    SELECT n.cell, CASE _measure WHEN 'probability' THEN s.probability WHEN 'state' THEN s.state
        WHEN 'level' THEN a.level WHEN 'score' THEN v.score ELSE v.value END AS level
    FROM _stored_nuclei(specimen) n JOIN at_frame ON n.frame = at_frame.frame
    LEFT JOIN spans s ON s.cell = n.cell AND n.frame BETWEEN s.first_frame AND s.last_frame
    LEFT JOIN amounts a ON a.nucleus = n.nucleus LEFT JOIN measured v ON v.nucleus = n.nucleus, asked
), founded AS MATERIALIZED (FROM _founders(specimen, founders, 'levels')),
lineages AS MATERIALIZED (
    SELECT count(*) AS n, [avg(l.level)] AS mean, var_pop(l.level) AS variance
    FROM levels l JOIN founded ON founded.cell = l.cell WHERE l.level IS NOT NULL GROUP BY founded.founder
)
FROM (
    SELECT _specimen AS specimen, _gene AS gene, _measure AS measure, at_frame.frame, at_frame.time, split.*
    FROM asked, at_frame, _variance_split('lineages') split
    UNION ALL BY NAME FROM _refuse('asked')
    UNION ALL BY NAME FROM _refuse('at_frame')
    UNION ALL BY NAME FROM _refuse('founded')
    UNION ALL BY NAME FROM _refuse('unknown')
) OFFSET 0;

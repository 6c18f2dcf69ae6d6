-- A gene's state in each nucleus of the frame nearest to a time.
CREATE OR REPLACE TEMP MACRO _states_at(of_specimen, of_gene, at_time) AS TABLE
WITH asked AS (SELECT _gene_fault(of_specimen, of_gene) AS fault),
at_frame AS MATERIALIZED (FROM _frame(of_specimen, at_time)),
spans AS (FROM _stored_expression_spans(of_specimen, of_gene)),
placed AS (FROM _stored_nuclei(of_specimen)),
named AS (FROM _cells(of_specimen)),
unknown AS (
    SELECT _dispute_fault(s) AS fault FROM spans s, at_frame WHERE at_frame.frame BETWEEN s.first_frame AND s.last_frame
)
FROM (
    SELECT s.specimen, s.gene, n.cell, c.name, n.nucleus, n.frame, n.time, s.state, s.probability, s.evidence,
        n.x, n.y, n.z, n.volume, _decay_at(s, n.frame) AS decay
    FROM at_frame JOIN placed n ON n.frame = at_frame.frame
    JOIN spans s ON s.cell = n.cell AND n.frame BETWEEN s.first_frame AND s.last_frame
    JOIN named c ON c.cell = n.cell
    UNION ALL BY NAME FROM _refuse('asked')
    UNION ALL BY NAME FROM _refuse('at_frame')
    UNION ALL BY NAME FROM _refuse('unknown')
) OFFSET 0;

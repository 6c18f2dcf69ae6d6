-- Each gene's state in each nucleus, after `express`: the `probability` that it is on, the `state` (1 where that is
-- above a half; NULL where replicates have no consensus), the `evidence` that it rests on, and `viterbi`, its state in
-- the likeliest joint history.
CREATE OR REPLACE TEMP VIEW expression_states AS
SELECT s.specimen, n.nucleus, n.cell, n.frame, n.time, s.gene,
    CASE WHEN NOT _disputed(s) THEN s.state END AS state,
    s.probability, s.evidence, s.viterbi
FROM _stored_expression_spans() s JOIN _stored_nuclei() n
    ON n.specimen = s.specimen AND n.cell = s.cell AND n.frame BETWEEN s.first_frame AND s.last_frame;

CREATE OR REPLACE TEMP VIEW expression_states AS
SELECT s.specimen, n.nucleus, n.cell, n.frame, n.time, s.gene, s.state, s.probability, s.evidence, s.viterbi
FROM _stored_expression_spans() s JOIN _stored_nuclei() n
    ON n.specimen = s.specimen AND n.cell = s.cell AND n.frame BETWEEN s.first_frame AND s.last_frame;

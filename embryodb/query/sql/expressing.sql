-- The cells in which a gene is on, in the frame nearest to a time, with their names, positions, `probability`
-- and `evidence`. A gene without states, or whose replicates have no consensus at that time, is an error.
CREATE OR REPLACE TEMP MACRO expressing(specimen, gene, time) AS TABLE
SELECT s.* EXCLUDE (decay) FROM _states_at(specimen, gene, time) s WHERE s.state = 1 ORDER BY s.cell;

-- The cells in which a gene is on, in the frame nearest to a time.
CREATE OR REPLACE TEMP MACRO expressing(specimen, gene, time) AS TABLE
SELECT s.* EXCLUDE (decay) FROM _states_at(specimen, gene, time) s WHERE s.state = 1 ORDER BY s.cell;

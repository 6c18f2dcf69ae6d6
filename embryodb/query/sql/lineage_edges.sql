-- Each mother and daughter: `specimen`, `parent` and `child`, as cell numbers.
CREATE OR REPLACE TEMP VIEW lineage_edges AS
SELECT specimen, parent, cell AS child FROM _stored_cells() WHERE parent IS NOT NULL;

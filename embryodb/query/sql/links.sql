-- Each link from a nucleus to the next, through divisions too: `specimen`, `source`, `target` (nuclei), and
-- `probability`, which is 1 where the link was given or curated.
CREATE OR REPLACE TEMP VIEW links AS FROM _links();

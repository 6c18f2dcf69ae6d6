-- The stored `cells`, with the best-known names. `given_name` is the curated name, else the source's. `name` is
-- the curated name, else the stored or given one, else that of the likeliest match.
CREATE OR REPLACE TEMP VIEW cells AS FROM _cells();

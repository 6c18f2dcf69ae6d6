-- The stored `nuclei`, with a `source_id` in every row. `links` has their link probabilities.
CREATE OR REPLACE TEMP VIEW nuclei AS FROM _nuclei();

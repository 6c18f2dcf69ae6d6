-- The `nuclei` of specimens that have anatomical axes, or are pooled into or registered to one that does.
-- x runs from anterior to posterior, y from left to right and z from ventral to dorsal, in the specimen's own size.
CREATE OR REPLACE TEMP VIEW anatomical_nuclei AS SELECT * EXCLUDE (anatomical) FROM _anatomical() WHERE anatomical;

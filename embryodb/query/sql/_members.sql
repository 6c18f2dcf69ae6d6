-- The specimens that were averaged into each canonical one.
CREATE OR REPLACE TEMP MACRO _members() AS TABLE
SELECT m.specimen, m.target FROM _stored_members() m WHERE m.averaged;

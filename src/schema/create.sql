-- Runs stored statements, and strikes them off.
SET LOCAL synchronous_commit = off;
SELECT set_config('reshard.schemas', array_agg(oid)::text, true) FROM pg_namespace;
{{statements}}
;
DELETE FROM reshard.pending WHERE position IN ({{positions}});
{{note}}

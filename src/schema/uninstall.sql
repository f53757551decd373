-- Undoes fleet/shard.sql and the guard's functions. The schema stays if it is also a control database's.
DROP VIEW reshard.map, reshard.sides;
DROP SEQUENCE reshard.gate, reshard.lease;
DROP TABLE reshard.shard, reshard.flow, reshard.unsettled, reshard.known, reshard.copied, reshard.dirty,
    reshard.pending, reshard.created, reshard.widened;
DO $$
BEGIN
    EXECUTE (SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc WHERE pronamespace = 'reshard'::regnamespace);
    IF NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'reshard'::regnamespace) THEN
        DROP SCHEMA reshard;
    END IF;
END $$

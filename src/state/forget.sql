-- Drops the control database's tables once they hold nothing that is still needed. The schema stays
-- if it is also a shard's.
DO $$
BEGIN
    LOCK reshard.move;
    IF NOT EXISTS (SELECT FROM reshard.move WHERE state ->> 'stage' NOT IN ('completed', 'aborted') OR (state ->> 'leftovers')::boolean) THEN
        DROP TABLE IF EXISTS reshard.event, reshard.wish, reshard.move, reshard.migrations;
        IF NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'reshard'::regnamespace) THEN
            DROP SCHEMA reshard;
        END IF;
    END IF;
END $$

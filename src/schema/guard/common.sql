-- The guard's functions that do not depend on the type of the key. Shards are numbered as in `names`.

-- Lets a write through, and keeps its owner from changing until it commits, or raises.
CREATE OR REPLACE FUNCTION reshard.admit(from_owner int, to_owner int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    locked boolean := CASE WHEN {{me}} IN (from_owner, to_owner) THEN pg_try_advisory_xact_lock_shared({{gate_lock}}) END;
    gate bigint := pg_sequence_last_value('reshard.gate');
    owner int := CASE gate & 4 WHEN 0 THEN from_owner ELSE to_owner END;
BEGIN
    -- A write that is not ours to take must not wait: its row may be one that the stream needs.
    IF NOT locked AND (owner = {{me}} OR gate & 3 = 3) THEN
        IF gate & 3 = 2 THEN
            RAISE 'writes are being switched; try again' USING ERRCODE = '40001';
        END IF;
        PERFORM pg_advisory_xact_lock_shared({{gate_lock}});
        gate := pg_sequence_last_value('reshard.gate');
        owner := CASE gate & 4 WHEN 0 THEN from_owner ELSE to_owner END;
    END IF;
    IF gate & 3 IN (1, 2) AND owner = {{me}} AND from_owner IS NOT NULL AND to_owner IS NOT NULL THEN
        RETURN false;
    ELSIF from_owner IS NULL OR to_owner IS NULL THEN
        RAISE 'no shard owns this shard key' USING ERRCODE = '23502', HINT = 'A NULL key needs null_key in the plan.';
    ELSIF gate & 3 IN (1, 2) OR gate IS NOT NULL AND from_owner = to_owner THEN
        RAISE 'MOVED % %', ({{names}})[owner + 1], gate >> 3 USING ERRCODE = 'RS001';
    END IF;
    RAISE 'writes are being switched; try again' USING ERRCODE = '40001';
END $$;

-- Like admit, for a row that may not move at all. A directory has no owner for the keys that it leaves here.
CREATE OR REPLACE FUNCTION reshard.admit_row(from_owner int, to_owner int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (coalesce(from_owner, {{unlisted}}) = {{me}} AND coalesce(to_owner, {{unlisted}}) = {{me}}) IS NOT TRUE
       AND reshard.admit(from_owner, to_owner);
END $$;

-- For a row's old and new keys under [from], and then under [to].
CREATE OR REPLACE FUNCTION reshard.guard(old_from anyelement, new_from anyelement, old_to anycompatible, new_to anycompatible)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN current_setting('reshard.driver', true) IS DISTINCT FROM 'on'
       AND (reshard.admit_row(reshard.{{from}}_owner(old_{{from}}), reshard.{{to}}_owner(old_{{to}}))
            OR (old_from IS DISTINCT FROM new_from OR old_to IS DISTINCT FROM new_to)
               AND reshard.admit_row(reshard.{{from}}_owner(new_{{from}}), reshard.{{to}}_owner(new_{{to}})));
END $$;

CREATE OR REPLACE FUNCTION reshard.guard_home(from_home text, to_home text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN current_setting('reshard.driver', true) IS DISTINCT FROM 'on' AND (from_home <> {{name}} OR to_home <> {{name}})
       AND reshard.admit(array_position({{names}}, from_home) - 1, array_position({{names}}, to_home) - 1);
END $$;

-- The row guards do their work in their WHEN clauses, which run as each row is written, before any
-- foreign key is checked, and queue nothing. They give false or raise, so this never runs.
CREATE OR REPLACE FUNCTION reshard.unreachable() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'the guard of % gave no verdict', TG_TABLE_NAME;
END $$;

-- On a shard that only one placement names, a statement counts even if it matches no row. One that
-- changed a row has the lock already, and one that changed none does not need it.
CREATE OR REPLACE FUNCTION reshard.guard_statement() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF pg_sequence_last_value('reshard.gate') & 7 = {{serving_gate}} THEN
        RETURN NULL;
    END IF;
    IF current_setting('reshard.driver', true) IS DISTINCT FROM 'on' THEN
        PERFORM reshard.admit({{from_stand_in}}, {{to_stand_in}});
    END IF;
    RETURN NULL;
END $$;

-- Whether a write to a reference table goes on to other shards depends on the side that owned writes
-- when it was made, so the log is told.
CREATE OR REPLACE FUNCTION reshard.guard_reference() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    side text;
BEGIN
    IF current_setting('reshard.driver', true) IS DISTINCT FROM 'on' THEN
        PERFORM reshard.admit({{from_stand_in}}, {{to_stand_in}});
        side := CASE pg_sequence_last_value('reshard.gate') & 4 WHEN 0 THEN 'from' ELSE 'to' END;
        IF side = ANY ({{leads}}) THEN
            PERFORM pg_logical_emit_message(true, 'reshard', 'lead ' || side);
        END IF;
    END IF;
    IF TG_OP = 'DELETE' THEN
        RETURN OLD;
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE FUNCTION reshard.guard_truncate() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('reshard.driver', true) IS DISTINCT FROM 'on' THEN
        RAISE 'cannot truncate % during or after the move %', TG_TABLE_NAME, {{move}}
            USING ERRCODE = '55000', HINT = 'Use DELETE. TRUNCATE works again on the shards in service once the move has ended.';
    END IF;
    RETURN NULL;
END $$;

-- Logs the shard keys of a row that has just changed, where the change record lacks them.
CREATE OR REPLACE FUNCTION reshard.note(keys text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN current_setting('reshard.driver', true) IS DISTINCT FROM 'on'
        AND pg_logical_emit_message(true, 'reshard', convert_to('keys ' || keys, 'UTF8')) IS NULL;
END $$;

-- A row as text, whatever the session's settings for dates.
CREATE OR REPLACE FUNCTION reshard.iso(keys record) RETURNS text LANGUAGE plpgsql SET DateStyle = ISO SET TimeZone = UTC AS $$
BEGIN
    RETURN keys::text;
END $$;

-- Logs the whole of a row whose shard key has just changed, with large values that the change
-- record leaves out.
CREATE OR REPLACE FUNCTION reshard.carry(new_row anyelement) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog SET client_encoding = 'UTF8' {{value_settings}} AS $$
BEGIN
    PERFORM pg_logical_emit_message(true, 'reshard', convert_to('carry ' || jsonb_agg(attname ORDER BY attnum)::text || chr(10), 'UTF8') || {{row}})
    FROM pg_attribute
    WHERE attrelid = (SELECT typrelid FROM pg_type WHERE oid = pg_typeof(new_row)) AND attnum > 0 AND NOT attisdropped
      AND current_setting('reshard.driver', true) IS DISTINCT FROM 'on'
    HAVING count(*) > 0;
    RETURN false;
END $$;

-- The epoch and the side that owns writes, as the caller's snapshot has them, and so as its rows do.
CREATE OR REPLACE FUNCTION reshard.seen(OUT epoch bigint, OUT writes text) LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    SELECT s.epoch, s.writes INTO epoch, writes FROM reshard.sides s;
    IF coalesce(epoch, 0) = {{earlier_epoch}} THEN
        writes := 'from';
    ELSIF coalesce(epoch, 0) < {{earlier_epoch}} THEN
        RAISE 'this snapshot is older than the last move; try again' USING ERRCODE = '40001';
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION reshard.admit, reshard.admit_row, reshard.guard(anyelement, anyelement, anycompatible, anycompatible),
    reshard.guard_home, reshard.note, reshard.iso, reshard.carry, reshard.seen TO PUBLIC;

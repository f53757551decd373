-- What a move keeps on each shard. The control database may share the schema.
CREATE SCHEMA IF NOT EXISTS reshard;
GRANT USAGE ON SCHEMA reshard TO PUBLIC;

CREATE TABLE IF NOT EXISTS reshard.shard (
    one_row   boolean PRIMARY KEY DEFAULT true CHECK (one_row),
    format    integer NOT NULL,
    name      text    NOT NULL,
    move_id   text    NOT NULL,
    move_name text    NOT NULL,
    term      bigint  NOT NULL,
    active    boolean NOT NULL,  -- false once the move has let go of this shard
    inherited boolean NOT NULL,  -- an earlier move left its guards here
    stand_ins boolean NOT NULL,  -- the application had functions of its own here, and relies on them
    layout    text    NOT NULL,  -- for an abort without the control database
    aborting  boolean NOT NULL DEFAULT false,  -- it overrules a record that has not heard of the abort
    leftovers boolean NOT NULL DEFAULT false,  -- `complete` has kept rows that the shard does not own
    slot_timeline text,          -- the server's when the slot was made
    slot_given_up boolean NOT NULL DEFAULT false,
    departed  jsonb   NOT NULL DEFAULT '{}',  -- by key, the other shard that a directory has put it on
    -- What is published. The map is written once a move, and the columns after it override its fields.
    map_move_id text,
    map       jsonb,
    epoch     bigint,
    reads     text,
    writes    text,
    locations jsonb
);

-- A sequence, because a table would show an old value to an old snapshot.
CREATE SEQUENCE IF NOT EXISTS reshard.gate;
-- When switched reads fall back, in microseconds since 1970. A table would bloat with its renewals.
CREATE SEQUENCE IF NOT EXISTS reshard.lease;

-- Without their LIMITs the planner expects thousands of rows, and takes 40 ms to compile each query of the map.
CREATE OR REPLACE VIEW reshard.sides AS
SELECT map_move_id AS move_id, epoch, writes,
       CASE WHEN reads <> writes AND pg_sequence_last_value('reshard.lease') > extract(epoch FROM clock_timestamp()) * 1000000
            THEN reads ELSE writes END AS reads,
       CASE WHEN reads <> writes
            THEN timestamptz 'epoch' + coalesce(pg_sequence_last_value('reshard.lease'), 0) * interval '1 microsecond' END AS reads_until
FROM reshard.shard WHERE epoch IS NOT NULL LIMIT 1;

CREATE OR REPLACE VIEW reshard.map AS
SELECT s.epoch, map || jsonb_build_object('shards', locations, 'writes', s.writes, 'reads', s.reads, 'reads_until', reads_until) AS map
FROM reshard.sides s, (SELECT map, locations FROM reshard.shard LIMIT 1) shard;

GRANT SELECT ON reshard.map, reshard.sides, reshard.gate, reshard.lease TO PUBLIC;

-- For each shard that sends here: all that it committed before the position is accounted for.
CREATE TABLE IF NOT EXISTS reshard.flow (
    source   text PRIMARY KEY,
    position pg_lsn NOT NULL,
    gap      boolean NOT NULL DEFAULT false  -- unless changes were lost, and the rows are still to compare
);

-- The tables that a source is not simply streaming.
CREATE TABLE IF NOT EXISTS reshard.unsettled (
    source text,
    tbl    text,
    stage  text NOT NULL CHECK (stage IN ('stale', 'copying', 'mending')),
    PRIMARY KEY (source, tbl)
);

-- Each table and sequence here as the move last took note of it. The row '' is for the enums.
CREATE TABLE IF NOT EXISTS reshard.known (
    tbl       text PRIMARY KEY,
    relid     oid NOT NULL,
    file      oid NOT NULL,
    columns   text NOT NULL,  -- changes with any ALTER of a column
    published text,
    digest    text NOT NULL,  -- of all that it matters to notice
    verified  text NOT NULL DEFAULT 'no' CHECK (verified IN ('no', 'checking', 'yes'))
);

-- The page ranges that have arrived, each committed with its rows.
CREATE TABLE IF NOT EXISTS reshard.copied (
    source     text,
    tbl        text,
    first_page bigint,
    end_page   bigint NOT NULL,
    filenode   bigint NOT NULL,
    PRIMARY KEY (source, tbl, first_page)
);

-- Keys whose rows must be copied again. The key [] stands for all of the flow's rows.
CREATE TABLE IF NOT EXISTS reshard.dirty (
    source text,
    tbl    text,
    digest bytea,  -- of the key, which may be too long for an index
    key    jsonb   NOT NULL,
    purged boolean NOT NULL DEFAULT false,  -- the row is known to be absent
    PRIMARY KEY (source, tbl, digest)
);

-- Statements of the source's schema that have not run here yet, and the objects of those that have.
CREATE TABLE IF NOT EXISTS reshard.pending (position integer PRIMARY KEY, part text NOT NULL, object text NOT NULL, statement text NOT NULL);
CREATE TABLE IF NOT EXISTS reshard.created (position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, kind text NOT NULL, identity text NOT NULL);

-- Replica identities that the move changed, and what they were.
CREATE TABLE IF NOT EXISTS reshard.widened (tbl text PRIMARY KEY, identity text NOT NULL);

-- First in every transaction of the tool: fails unless the caller's term is the shard's, keeps it
-- so until commit, and tells the stream to pass over the transaction.
CREATE OR REPLACE FUNCTION reshard.begin_work(their_move text, their_term bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared({{term_lock}});
    IF NOT EXISTS (SELECT FROM reshard.shard WHERE move_id = their_move AND term = their_term) THEN
        RAISE 'another driver has taken over' USING ERRCODE = 'RS002';
    END IF;
    PERFORM pg_logical_emit_message(true, 'reshard', 'own');
END $$;

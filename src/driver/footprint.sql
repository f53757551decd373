-- What the move {{name}} does. This is for reading: `reshard run` makes these changes itself.
--
-- A lock that holds up queries is asked for with lock_timeout = 200ms, and again until it is had.
-- Rows are read with COPY under ACCESS SHARE. They are written with COPY, INSERT, UPDATE and DELETE
-- under ROW EXCLUSIVE, with session_replication_role = replica, and only where the shard does not own them.
-- A switch takes pg_advisory_lock({{lock}}), which writers of moving keys share, and calls
-- nextval on each sequence. Before the first, it runs ANALYZE on the new shards.
-- A new driver calls pg_terminate_backend on the connections of the one before it.
-- `complete` and `abort` drop the slots and publications, restore the replica identities, and delete
-- the second copy of each row. `abort` also drops the guards and all that was created.

-- ======== The control database ========

CREATE SCHEMA IF NOT EXISTS reshard;
{{control}}

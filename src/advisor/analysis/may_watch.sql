-- Why the change log is not to be sampled, or NULL. A standby or a move may need the last slot.
SELECT CASE
    WHEN pg_is_in_recovery() THEN 'it is a standby'
    WHEN current_setting('wal_level') <> 'logical' THEN 'its wal_level is not logical'
    WHEN current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) < 2
        THEN 'it has no replication slot to spare'
END

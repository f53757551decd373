SELECT json_build_array(
    CASE WHEN slot_timeline <> {{timeline}} THEN 'was on a server that a standby has since replaced'
         WHEN slot_name IS NULL THEN 'is gone'
         WHEN wal_status = 'lost' THEN 'has lost the log that it needs'
         WHEN confirmed_flush_lsn IS NULL OR confirmed_flush_lsn > '{{earliest}}' THEN 'is past changes that a target never got'
         WHEN pg_current_wal_insert_lsn() < '{{latest}}' THEN 'is on a server that has gone back in time' END,
    slot_given_up AND slot_timeline = {{timeline}})
FROM reshard.shard LEFT JOIN pg_replication_slots ON slot_name = {{slot}}

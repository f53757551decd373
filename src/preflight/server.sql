-- What a move needs to know of a server and its database, beyond the tables.
WITH extension_member AS (SELECT classid, objid FROM pg_depend WHERE deptype = 'e')
SELECT json_build_object(
    'major', current_setting('server_version_num')::int / 10000,
    'instance', pg_postmaster_start_time() || ' ' || current_setting('port'),
    'database', current_database(),
    'role', current_user,
    'encoding', current_setting('server_encoding'),
    'standby', pg_is_in_recovery(),
    'wal_level', current_setting('wal_level'),
    'free_slots', current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
    'free_senders', current_setting('max_wal_senders')::int
        - (SELECT count(*) FROM pg_stat_replication WHERE application_name NOT LIKE 'reshard check%'),
    'may_create', has_database_privilege(current_database(), 'CREATE'),
    'bypasses_row_security', (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user),
    'large_objects', EXISTS (SELECT FROM pg_largeobject_metadata),
    'roles', ARRAY(SELECT rolname FROM pg_roles),
    'roles_in_use', ARRAY(
        SELECT pg_get_userbyid(refobjid) FROM pg_shdepend d
        WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND refclassid = 'pg_authid'::regclass
          AND classid NOT IN ('pg_extension'::regclass, 'pg_publication'::regclass, 'pg_largeobject'::regclass)
          AND (classid, objid) NOT IN (TABLE extension_member)
          AND CASE WHEN classid = 'pg_namespace'::regclass THEN objid <> coalesce(to_regnamespace('reshard'), 0)
                   ELSE (pg_identify_object(classid, objid, 0)).schema IS DISTINCT FROM 'reshard' END
        -- The server records no dependency on the role that initdb made.
        UNION SELECT pg_get_userbyid(relowner) FROM pg_class
        WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'S') AND relnamespace <> coalesce(to_regnamespace('reshard'), 0)
          AND ('pg_class'::regclass::oid, oid) NOT IN (TABLE extension_member)),
    'extensions', ARRAY(SELECT extname FROM pg_extension WHERE extname <> 'plpgsql'),
    'has_moved', to_regclass('reshard.shard') IS NOT NULL)

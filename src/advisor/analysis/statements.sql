SELECT coalesce(json_agg(json_build_array(left(query, {{characters}}), calls)), '[]') FROM (
    SELECT query, calls FROM {{schema}}.pg_stat_statements
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND query IS NOT NULL AND query NOT LIKE '%TABLESAMPLE SYSTEM%'
    ORDER BY calls DESC LIMIT {{statements}}
) s

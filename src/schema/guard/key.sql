-- Made once for each type of shard key.

CREATE OR REPLACE FUNCTION reshard.from_owner(key {{type}}) RETURNS int LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN {{from_owner}};
END $$;

CREATE OR REPLACE FUNCTION reshard.to_owner(key {{type}}) RETURNS int LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN {{to_owner}};
END $$;

-- Runs for every row that the application writes. PL/pgSQL sets up each expression anew in every
-- transaction, so the usual write meets as few as can be. A key's class is 1 if this shard has it
-- under [from], plus 5 if under [to]: the low bits of the gate that lets it through, or 6 if it stays.
CREATE OR REPLACE FUNCTION reshard.guard(old_key {{type}}, key {{type}}) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    class int;
    token bigint;
BEGIN
    class := CASE WHEN current_setting('reshard.driver', true) = 'on' THEN 6 WHEN old_key = key THEN {{at_once}} ELSE 0 END;
    {{otherwise}}
    IF class = 6 OR class > 0 AND pg_try_advisory_xact_lock_shared({{gate_lock}}) AND pg_sequence_last_value('reshard.gate') & 7 = class THEN
        RETURN false;
    END IF;
    RETURN reshard.guard(old_key, key, old_key, key);
END $$;

GRANT EXECUTE ON FUNCTION reshard.from_owner({{type}}), reshard.to_owner({{type}}), reshard.guard({{type}}, {{type}}) TO PUBLIC;

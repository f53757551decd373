-- The functions of a shard key, which they take as text. The placements are written out in each, as a
-- further call would cost more than they do.

CREATE OR REPLACE FUNCTION reshard.guard(from_key text, to_key text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    from_owner int;
    to_owner int;
BEGIN
    IF current_setting('reshard.driver', true) = 'on' THEN
        RETURN false;
    END IF;
    from_owner := {{from_owner}};
    to_owner := {{to_owner}};
    IF from_owner = {{me}} AND to_owner = {{me}} THEN
        RETURN false;
    END IF;
    RETURN reshard.admit(from_owner, to_owner);
END $$;

CREATE OR REPLACE FUNCTION reshard.guard(old_from text, old_to text, new_from text, new_to text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN current_setting('reshard.driver', true) IS DISTINCT FROM 'on' AND (reshard.guard(old_from, old_to)
        OR (old_from IS DISTINCT FROM new_from OR old_to IS DISTINCT FROM new_to) AND reshard.guard(new_from, new_to));
END $$;

CREATE OR REPLACE FUNCTION reshard.guard_home(from_home text, to_home text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN current_setting('reshard.driver', true) IS DISTINCT FROM 'on' AND (from_home <> {{name}} OR to_home <> {{name}})
        AND reshard.admit(array_position({{names}}, from_home) - 1, array_position({{names}}, to_home) - 1);
END $$;

CREATE OR REPLACE FUNCTION reshard.owner(side text, from_key text, to_key text) RETURNS text LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
BEGIN
    RETURN ({{names}})[1 + (CASE side WHEN 'from' THEN {{from_owner}} WHEN 'to' THEN {{to_owner}} END)];
END $$;

GRANT EXECUTE ON FUNCTION reshard.guard(text, text), reshard.guard(text, text, text, text), reshard.guard_home,
    reshard.owner, reshard.admit, reshard.note, reshard.carry TO PUBLIC;

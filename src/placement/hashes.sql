-- The hashes that PostgreSQL lacks. Products are cut to 32 bits before they could overflow a bigint.

CREATE OR REPLACE FUNCTION reshard.crc32(bytes bytea) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    crc bigint := 4294967295;
BEGIN
    FOR i IN 0 .. length(bytes) - 1 LOOP
        crc := (crc >> 8) # ('{{crc32_table}}'::bigint[])[((crc # get_byte(bytes, i)) & 255) + 1];
    END LOOP;
    RETURN crc # 4294967295;
END $$;

CREATE OR REPLACE FUNCTION reshard.crc16(bytes bytea) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    brace int := position('{'::bytea IN bytes);
    crc int := 0;
BEGIN
    IF brace > 0 THEN
        crc := position('}'::bytea IN substr(bytes, brace + 1));
        bytes := CASE WHEN crc > 1 THEN substr(bytes, brace + 1, crc - 1) ELSE bytes END;
        crc := 0;
    END IF;
    FOR i IN 0 .. length(bytes) - 1 LOOP
        crc := ((crc & 255) << 8) # ('{{crc16_table}}'::int[])[((crc >> 8) # get_byte(bytes, i)) + 1];
    END LOOP;
    RETURN crc;
END $$;

CREATE OR REPLACE FUNCTION reshard.fnv1a(bytes bytea) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    h bigint := 2166136261;
BEGIN
    FOR i IN 0 .. length(bytes) - 1 LOOP
        h := ((h # get_byte(bytes, i)) * 16777619) & 4294967295;
    END LOOP;
    RETURN h;
END $$;

-- A factor past 2^31 is written less 2^32, which gives the same low bits.
CREATE OR REPLACE FUNCTION reshard.murmur3(bytes bytea) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    size int := length(bytes);
    h bigint := 0;
    k bigint;
BEGIN
    bytes := bytes || int4send(0);
    FOR i IN 0 .. size - 1 BY 4 LOOP
        k := (get_byte(bytes, i) + 256 * get_byte(bytes, i + 1) + 65536 * get_byte(bytes, i + 2)
              + 16777216::bigint * get_byte(bytes, i + 3)) * -862048943 & 4294967295;
        h := h # (((k << 15 | (k >> 17)) & 4294967295) * 461845907 & 4294967295);
        IF i + 4 <= size THEN
            h := ((h << 13 | (h >> 19)) & 4294967295) * 5 + 3864292196 & 4294967295;
        END IF;
    END LOOP;
    h := h # size;
    h := (h # (h >> 16)) * -2048144789 & 4294967295;
    h := (h # (h >> 13)) * -1028477387 & 4294967295;
    RETURN h # (h >> 16);
END $$;

-- The token is taken modulo 2^64, and kept as two halves.
CREATE OR REPLACE FUNCTION reshard.jump(token bigint, buckets int) RETURNS int LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    high bigint := token >> 32 & 4294967295;
    low bigint := token & 4294967295;
    bucket int := 0;
    onward float8;
BEGIN
    LOOP
        -- The factor is 666578663 * 2^32 - 2018463491.
        token := low * -2018463491 + 1;
        high := (token >> 32) + (low * 666578663 & 4294967295) + (high * -2018463491 & 4294967295) & 4294967295;
        low := token & 4294967295;
        onward := (bucket + 1) * (2147483648::float8 / ((high >> 1) + 1));
        IF onward >= buckets THEN
            RETURN bucket;
        END IF;
        bucket := floor(onward);
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION reshard.crc32, reshard.crc16, reshard.fnv1a, reshard.murmur3, reshard.jump TO PUBLIC;

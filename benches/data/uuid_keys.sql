-- One row a key.
CREATE TABLE sessions (tenant_id uuid NOT NULL, started_at timestamptz NOT NULL, agent text NOT NULL);
INSERT INTO sessions SELECT md5(n::text)::uuid, timestamptz '2026-01-01Z' + n * interval '1 s', md5('a' || n) FROM generate_series(1, 2 * :scale) n;
ALTER TABLE sessions ADD PRIMARY KEY (tenant_id);

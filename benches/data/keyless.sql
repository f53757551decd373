CREATE TABLE logs (tenant_id int NOT NULL, at timestamptz NOT NULL, line text NOT NULL);
INSERT INTO logs SELECT n % 1000, timestamptz '2026-01-01Z' + n * interval '1 s', repeat(md5(n::text), 3) FROM generate_series(1, 2 * :scale) n;
CREATE INDEX ON logs (tenant_id, at);

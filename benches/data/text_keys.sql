-- Ten rows a key.
CREATE TABLE visits (tenant_id text NOT NULL, id bigint NOT NULL, page text NOT NULL);
INSERT INTO visits SELECT 'user' || n % (:scale / 5) || '@example.com', n, '/items/' || md5(n::text) FROM generate_series(1, 2 * :scale) n;
ALTER TABLE visits ADD PRIMARY KEY (tenant_id, id);

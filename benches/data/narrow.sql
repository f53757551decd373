CREATE TABLE likes (tenant_id int NOT NULL, id int NOT NULL);
INSERT INTO likes SELECT n % 1000, n FROM generate_series(1, 4 * :scale) n;
ALTER TABLE likes ADD PRIMARY KEY (tenant_id, id);

#!/bin/sh
# Hooks that repoint one PgBouncer database from one server to another. Each may run more than once.
#
#   PGBOUNCER_URL        its admin console: postgres://admin@pooler:6432/pgbouncer
#   PGBOUNCER_DATABASE   the name that the application connects to
#   PGBOUNCER_INCLUDE    a file for that database alone, which pgbouncer.ini names in its
#                        [databases] section with %include
#   PGBOUNCER_FROM, _TO  the database's line on each side: host=db0 port=5432 dbname=shop
set -eu

console() {
  psql -XAtq -v ON_ERROR_STOP=1 -d "$PGBOUNCER_URL" -c "$1"
}

# PgBouncer takes it for an error to pause a database twice, or to resume one that is not paused.
paused() {
  databases=$(psql -XAq -d "$PGBOUNCER_URL" -c 'SHOW DATABASES') || exit
  printf '%s\n' "$databases" | awk -F '|' '
    NR == 1 { for (i = 1; i <= NF; i++) if ($i == "paused") column = i }
    $1 == ENVIRON["PGBOUNCER_DATABASE"] && $column == 1 { found = 1 }
    END { exit !found }'
}

name=\"$(printf %s "$PGBOUNCER_DATABASE" | sed 's/"/""/g')\"
case $1 in
  pause) console "PAUSE $name" ;;
  point)
    if [ "$RESHARD_SIDE" = to ]; then line=$PGBOUNCER_TO; else line=$PGBOUNCER_FROM; fi
    # In one step, and with the owner and the mode that the file has.
    cp -p "$PGBOUNCER_INCLUDE" "$PGBOUNCER_INCLUDE.new"
    printf '%s = %s\n' "$name" "$line" >"$PGBOUNCER_INCLUDE.new"
    mv "$PGBOUNCER_INCLUDE.new" "$PGBOUNCER_INCLUDE"
    console RELOAD
    ;;
  resume) if paused; then console "RESUME $name"; fi ;;
  *)
    echo "usage: $0 pause|point|resume" >&2
    exit 2
    ;;
esac

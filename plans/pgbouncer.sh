#!/bin/sh
# Hooks that repoint one PgBouncer database from one server to another. Each may run more than once.
#
#   PGBOUNCER_URL        its admin console: postgres://admin@pooler:6432/pgbouncer
#                        `ps` can show that, so keep the password in ~/.pgpass
#   PGBOUNCER_DATABASE   the name that the application connects to: letters, digits and _
#   PGBOUNCER_INCLUDE    a file for that database alone, which pgbouncer.ini names in its
#                        [databases] section with %include
#   PGBOUNCER_FROM, _TO  the database's settings on each side: host=db0 port=5432 dbname=shop
set -eu
: "${PGBOUNCER_URL:?}" "${PGBOUNCER_DATABASE:?}" "${PGBOUNCER_INCLUDE:?}" "${PGBOUNCER_FROM:?}" "${PGBOUNCER_TO:?}"

console() {
  psql -XAq -v ON_ERROR_STOP=1 -d "$PGBOUNCER_URL" -c "$1"
}

# One column of the database's row in SHOW DATABASES.
shown() {
  databases=$(console 'SHOW DATABASES') || exit
  printf '%s\n' "$databases" | awk -F '|' -v wanted="$1" '
    NR == 1 { for (i = 1; i <= NF; i++) if ($i == wanted) column = i }
    NR > 1 && $1 == ENVIRON["PGBOUNCER_DATABASE"] { print $column }'
}

point() {
  # In one step, and with the owner and the mode that the file has.
  cp -p "$PGBOUNCER_INCLUDE" "$PGBOUNCER_INCLUDE.new"
  printf '%s = %s\n' "$PGBOUNCER_DATABASE" "$1" >"$PGBOUNCER_INCLUDE.new"
  mv "$PGBOUNCER_INCLUDE.new" "$PGBOUNCER_INCLUDE"
  console RELOAD
  # RELOAD may report success for a file that it could not use.
  for setting in $1; do
    case $setting in
      host=* | port=*) now=$(shown "${setting%%=*}") ;;
      dbname=*) now=$(shown database) ;;
      *) continue ;;
    esac
    [ "$now" = "${setting#*=}" ] || { echo "PgBouncer has not taken $setting; see its log" >&2; exit 1; }
  done
}

case $1 in
  pause) console "PAUSE $PGBOUNCER_DATABASE" ;;
  point) if [ "$RESHARD_SIDE" = to ]; then point "$PGBOUNCER_TO"; else point "$PGBOUNCER_FROM"; fi ;;
  resume)
    # It is an error to resume a database that is not paused.
    paused=$(shown paused)
    [ "$paused" != 1 ] || console "RESUME $PGBOUNCER_DATABASE"
    ;;
  *) echo "usage: $0 pause|point|resume" >&2; exit 2 ;;
esac

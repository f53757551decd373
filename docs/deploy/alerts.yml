# A driver and its standby report the same move, so each rule takes them together.
groups:
  - name: reshard
    rules:
      - alert: ReshardGone
        # A process can exit before it has reported the end of its move, so silence this after `complete` or `abort`.
        expr: max by (move) (last_over_time(reshard_state_readable[1d])) unless on (move) reshard_state_readable
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No process reports on {{ $labels.move }}. Unless it has ended, its shards are keeping their WAL: run `reshard run`."
      - alert: ReshardStateUnreadable
        expr: max by (move) (reshard_state_readable) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The control database of {{ $labels.move }} does not answer, so nothing streams."
      - alert: ReshardNoDriver
        expr: max by (move) (reshard_driver_alive) == 0 and on (move) reshard_lag_seconds
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No process drives {{ $labels.move }}. Look at the log of `reshard run`."
      - alert: ReshardShardDown
        expr: max by (move, shard) (reshard_shard_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.move }} does not answer."
      - alert: ReshardWalPilingUp
        expr: max by (move, shard) (reshard_retained_wal_bytes) > on (move) group_left max by (move) (reshard_max_retained_wal_bytes) / 2
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Shard {{ $labels.shard }} keeps {{ $value | humanize }}B of WAL for {{ $labels.move }}, over half of what gives its slot up."
      - alert: ReshardNoRollback
        expr: max by (move) (reshard_rollback_available) == 0 and on (move) reshard_phase{phase="writes-switched"} == 1 and on (move) reshard_lag_seconds
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.move }} has switched writes and could not roll back. `reshard status` says why."
      - alert: ReshardNeedsPerson
        expr: max by (move) (reshard_needs_person) == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.move }} waits for a person. `reshard status` has the remedy."
      - alert: ReshardBlocked
        expr: max by (move) (reshard_blocked - reshard_needs_person) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.move }} has been blocked for 15 minutes. `reshard status` says why."
      - alert: ReshardLagging
        expr: max by (move) (reshard_lag_seconds) > max by (move) (reshard_max_lag_seconds)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.move }} is {{ $value | humanizeDuration }} behind, so it could not switch or roll back now."
      - alert: ReshardHeld
        expr: max by (move) (reshard_held) == 1 and on (move) reshard_work_done_bytes < reshard_work_bytes
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The throttle has held the bulk work of {{ $labels.move }} for an hour. `reshard status` says why."

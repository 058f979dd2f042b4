groups:
  - name: celery-safeguards
    rules:
      - alert: SafeguardsTasksFailed
        expr: max by (job, task, queue) (celery_safeguards_backlog{state="failed"}) > 0
        labels:
          severity: page
        annotations:
          summary: "{{ $value }} {{ $labels.task }} tasks failed without running"
          action: manage.py safeguards list --state failed

      # By default a parked task fails after five minutes. This leaves time to finish the deploy.
      - alert: SafeguardsTasksParked
        expr: max by (job, task, queue) (celery_safeguards_oldest_age_seconds{state="parked"}) > 180
        labels:
          severity: warning
        annotations:
          summary: "No worker on queue {{ $labels.queue }} has been able to run {{ $labels.task }}"
          action: manage.py safeguards list --state parked

      - alert: SafeguardsTasksErrored
        expr: max by (job, task, queue) (celery_safeguards_recently_errored) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} {{ $labels.task }} tasks raised, and have no retry left"
          action: manage.py safeguards list --state errored --since "1h ago"

      - alert: SafeguardsQueueSlow
        expr: max by (job, queue) (celery_safeguards_oldest_queued_seconds) > 900
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Tasks wait for over 15 minutes on queue {{ $labels.queue }}"
          action: Add workers, or see what holds them with manage.py safeguards list --state running

      # Leave this out if your users pause scopes for as long as they like.
      - alert: SafeguardsPauseForgotten
        expr: max by (job) (celery_safeguards_oldest_pause_seconds) > 86400
        labels:
          severity: warning
        annotations:
          summary: A scope has been paused for over a day
          action: manage.py safeguards status

      - alert: SafeguardsGuardsSkipping
        expr: sum by (job, task) (increase(celery_safeguards_skipped_total{cause="guard"}[15m])) > 100
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.task }} keeps raising Skip"
          action: manage.py safeguards list --state revoked --since "15m ago"

      - alert: SafeguardsTasksOverdue
        expr: max by (job) (celery_safeguards_overdue) > 0
        for: 2m
        labels:
          severity: page
        annotations:
          summary: "{{ $value }} committed tasks are not reaching the broker"
          action: manage.py safeguards status

      - alert: SafeguardsBrokerAway
        expr: max by (job) (celery_safeguards_problem{kind="broker"}) > 0
        for: 2m
        labels:
          severity: page
        annotations:
          summary: The broker cannot be reached, so no task runs
          action: manage.py safeguards status

      - alert: SafeguardsQueueUnread
        expr: max by (job, queue) (celery_safeguards_unread_queue_seconds) > 180
        labels:
          severity: page
        annotations:
          summary: "Tasks wait on queue {{ $labels.queue }}, and no worker reads it"
          action: Start a worker on the queue, or fix the route

      # It also holds for a while in a deploy whose producers come before its workers.
      - alert: SafeguardsHeldTasksUnrunnable
        expr: max by (job) (celery_safeguards_problem{kind="unrunnable"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Held tasks will fail when they are due
          action: manage.py safeguards status

      # Leave `no_worker` out if your workers scale to zero beside a dedicated relay.
      - alert: SafeguardsNoRelay
        expr: max by (job) (celery_safeguards_problem{kind=~"no_relay|no_worker"}) > 0
        for: 2m
        labels:
          severity: page
        annotations:
          summary: No worker is alive
          action: Start a worker with SafeguardsStep

      - alert: SafeguardsTasksOutOfSight
        expr: max by (job, kind) (celery_safeguards_problem{kind=~"orphaned|unreachable"}) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Stored tasks are {{ $labels.kind }}"
          action: manage.py safeguards status

      - alert: SafeguardsNotMonitored
        expr: max by (job) (celery_safeguards_up) == 0 or absent(celery_safeguards_up)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The backlog cannot be read, so the other alerts cannot fire
          action: Check the database and the scrape target

# Prometheus alert rules. Every gateway reports the same deployment-wide gauges, hence max() and min().
groups:
  - name: turnkeep
    rules:
      # Without a gateway to scrape, the other rules have no data and cannot fire.
      - alert: TurnkeepNoGateway
        expr: absent(turnkeep_database_up)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Prometheus cannot scrape any gateway.

      - alert: TurnkeepDatabaseDown
        expr: turnkeep_database_up == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A gateway cannot connect to PostgreSQL and is returning 503.

      - alert: TurnkeepRequestsFailing
        expr: |
          sum(rate(turnkeep_request_seconds_count{status=~"5.."}[5m]))
            / sum(rate(turnkeep_request_seconds_count[5m])) > 0.02
        for: 5m
        labels: {severity: page}
        annotations:
          summary: More than 2% of requests return a 5xx status, including provider errors relayed by the proxy.

      - alert: TurnkeepSlowReads
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(turnkeep_request_seconds_bucket{route=~"read_messages|read_context"}[5m]))) > 0.25
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The p99 read latency exceeds 250 ms. Check the cache hit rate and PostgreSQL.

      - alert: TurnkeepNoWorker
        expr: max(turnkeep_workers) == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No worker is running. Summarization, fact extraction and deletion have stopped.

      - alert: TurnkeepBacklogOld
        expr: max(turnkeep_backlog_age_seconds) > 600
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The oldest job has been due for over 10 minutes. Run `turnkeep jobs` for the cause.

      - alert: TurnkeepErasureStuck
        expr: max(turnkeep_pending_erasure_age_seconds) > 900
        for: 5m
        labels: {severity: page}
        annotations:
          summary: An erasure has been pending for over 15 minutes. Run `turnkeep doctor`.

      - alert: TurnkeepDeadLetters
        expr: max(turnkeep_dead_letters) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A job failed permanently and created a dead letter. Run `turnkeep jobs` for the cause.

      - alert: TurnkeepWebhooksFailing
        expr: max(turnkeep_webhook_pending_age_seconds) > 3600 or max(turnkeep_webhook_failed_deliveries) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A webhook delivery has failed or has been pending for over an hour. Run `turnkeep webhook list`.

# For `promtool test rules`: each alert is inactive at the first eval_time, and fires once at the second.
rule_files: [../../../ops/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'turnkeep_database_up{instance="a"}', values: 1x4 stale}
      - {series: 'turnkeep_database_up{instance="b"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: TurnkeepNoGateway, eval_time: 9m}
      - alertname: TurnkeepNoGateway
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: Prometheus cannot scrape any gateway.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_database_up', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: TurnkeepDatabaseDown, eval_time: 10m}
      - alertname: TurnkeepDatabaseDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: A gateway cannot connect to PostgreSQL and is returning 503.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_request_seconds_count{status="200"}', values: 0+100x40}
      - {series: 'turnkeep_request_seconds_count{status="503"}', values: 0+1x15 25+10x25}
    alert_rule_test:
      - {alertname: TurnkeepRequestsFailing, eval_time: 15m}
      - alertname: TurnkeepRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: More than 2% of requests return a 5xx status, including provider errors relayed by the proxy.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_request_seconds_bucket{route="read_context", le="0.1"}', values: 0+100x15 1500x25}
      - {series: 'turnkeep_request_seconds_bucket{route="read_context", le="1.0"}', values: 0+100x40}
      - {series: 'turnkeep_request_seconds_bucket{route="read_context", le="+Inf"}', values: 0+100x40}
      - {series: 'turnkeep_request_seconds_bucket{route="complete_chat", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: TurnkeepSlowReads, eval_time: 15m}
      - alertname: TurnkeepSlowReads
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: The p99 read latency exceeds 250 ms. Check the cache hit rate and PostgreSQL.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_workers', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: TurnkeepNoWorker, eval_time: 12m}
      - alertname: TurnkeepNoWorker
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No worker is running. Summarization, fact extraction and deletion have stopped.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_backlog_age_seconds{instance="a"}', values: 0+60x40}
      - {series: 'turnkeep_backlog_age_seconds{instance="b"}', values: 0+60x40}
    alert_rule_test:
      - {alertname: TurnkeepBacklogOld, eval_time: 12m}
      - alertname: TurnkeepBacklogOld
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: The oldest job has been due for over 10 minutes. Run `turnkeep jobs` for the cause.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_pending_erasure_age_seconds', values: 0+60x40}
    alert_rule_test:
      - {alertname: TurnkeepErasureStuck, eval_time: 15m}
      - alertname: TurnkeepErasureStuck
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: An erasure has been pending for over 15 minutes. Run `turnkeep doctor`.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_dead_letters', values: 0x9 2x30}
    alert_rule_test:
      - {alertname: TurnkeepDeadLetters, eval_time: 20m}
      - alertname: TurnkeepDeadLetters
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: A job failed permanently and created a dead letter. Run `turnkeep jobs` for the cause.

  - interval: 1m
    input_series:
      - {series: 'turnkeep_webhook_pending_age_seconds', values: 0+60x80 0x40}
      - {series: 'turnkeep_webhook_failed_deliveries', values: 0x99 1x20}
    alert_rule_test:
      - {alertname: TurnkeepWebhooksFailing, eval_time: 70m}
      - alertname: TurnkeepWebhooksFailing
        eval_time: 78m
        exp_alerts: &webhook_alerts
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: A webhook delivery has failed or has been pending for over an hour. Run `turnkeep webhook list`.
      - {alertname: TurnkeepWebhooksFailing, eval_time: 90m}
      - {alertname: TurnkeepWebhooksFailing, eval_time: 118m, exp_alerts: *webhook_alerts}

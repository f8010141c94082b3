# For promtool test rules. Node "bad" has every trouble, and "good" comes close to some.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tensorferry", instance="bad"}', values: 0x40}
      - {series: 'up{job="tensorferry", instance="good"}', values: 1x39 0}
      # A pod that finishes misses a scrape, and is then dropped from the targets.
      - {series: 'up{job="tensorferry", instance="finished"}', values: 1x36 0 stale}
      - {series: 'ferry_coordinator_up{instance="bad"}', values: 0x40}
      - {series: 'ferry_coordinator_up{instance="good"}', values: 1x39 0}
      - {series: 'ferry_etcd_up{instance="bad"}', values: 1x34 0x5}
      - {series: 'ferry_etcd_up{instance="good"}', values: 1x35 0x4}
      # In the last 15 minutes, "bad" sees four elections and "good" three.
      - {series: 'ferry_election_term{instance="bad"}', values: 1x27 2x2 3x2 4x2 5x3}
      - {series: 'ferry_election_term{instance="good"}', values: 1x20 2x9 3x2 4x2 5x3}
      - {series: 'ferry_gpu_failed{instance="bad"}', values: 1x40}
      - {series: 'ferry_gpu_failed{instance="good"}', values: 0x40}
      - {series: 'ferry_errors_total{instance="bad", error="DataLoss"}', values: 0x35 1x4}
      - {series: 'ferry_errors_total{instance="bad", error="PeerLost"}', values: 0+1x40}
      - {series: 'ferry_errors_total{instance="good", error="PeerLost"}', values: 0x37 64x2}
      - {series: 'ferry_group_wait_seconds{instance="bad", group="bad"}', values: 0+60x40}
      - {series: 'ferry_group_wait_seconds{instance="good", group="good"}', values: 100x40}
      - {series: 'ferry_memory_used_bytes{instance="bad"}', values: 95x40}
      - {series: 'ferry_memory_used_bytes{instance="good"}', values: 85x40}
      - {series: 'ferry_memory_limit_bytes{instance="bad"}', values: 100x40}
      - {series: 'ferry_memory_limit_bytes{instance="good"}', values: 100x40}
      - {series: 'ferry_storage_problems{instance="bad"}', values: 1x40}
      - {series: 'ferry_storage_problems{instance="good"}', values: 0x40}
      - {series: 'ferry_weights_version_lag{instance="bad"}', values: 0+1x40}
      - {series: 'ferry_weights_version_lag{instance="good"}', values: 1+1x9 1+1x9 1+1x9 1+1x10}
    promql_expr_test:
      - expr: count by (instance, group) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{instance="bad"}', value: 10}
          - {labels: '{group="bad"}', value: 1}

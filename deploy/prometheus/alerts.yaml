groups:
  - name: tensorferry
    rules:
      - alert: FerryDaemonDown
        expr: up{job="tensorferry"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."
      - alert: FerryCoordinatorUnreachable
        expr: ferry_coordinator_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no coordinator. Run ferry doctor there."
      - alert: FerryEtcdUnreachable
        expr: ferry_etcd_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use etcd, which a failover needs. Its log says why."
      - alert: FerryCoordinatorKeepsChanging
        expr: changes(ferry_election_term[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting a new coordinator. Check etcd and the network."
      - alert: FerryGpuFailed
        expr: ferry_gpu_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} has failed. Restart the daemon."
      - alert: FerryDataLoss
        expr: increase(ferry_errors_total{error="DataLoss"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has refused weights with a wrong checksum."
      - alert: FerryGroupWaiting
        expr: max by (job_namespace, group) (ferry_group_wait_seconds) > 120
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is waiting. ferry status says for whom."
      - alert: FerryPeersKeepDying
        expr: increase(ferry_errors_total{error="PeerLost"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Groups on {{ $labels.instance }} keep losing ranks. Its log names them."
      - alert: FerryMemoryNearlyFull
        expr: ferry_memory_used_bytes / ferry_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is near its memory limit."
      - alert: FerryWeightsNotSaved
        expr: ferry_storage_problems > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has trouble with its disk. ferry status says what."
      - alert: FerryWeightsStale
        expr: ferry_weights_version_lag > 0 and delta(ferry_weights_version_lag[15m]) > 0 and resets(ferry_weights_version_lag[15m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps falling behind on {{ $labels.model }}."

# Each summary looks up the node's name in Nomad, and falls back on its address. The name is not a
# label of the alert, which would start again whenever the name was learnt or changed.
groups:
  - name: nomad-gpu
    rules:
      - alert: NomadGpuFault
        expr: nomad_gpu_fault == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            is faulty: {{ $labels.signal }}
          description: Run `nomad-gpu health` there for the remedy.

      - alert: NomadGpuDriverDown
        expr: nomad_gpu_driver_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            The driver on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            does not answer for every GPU
          description: Run `nomad-gpu doctor` there.

      - alert: NomadGpuPluginDown
        expr: up == 0 and on (job, instance) last_over_time(nomad_gpu_build_info[1d])
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            nomad-gpu on
            {{ with printf "topk(1, max_over_time(timestamp(nomad_gpu_node_info{instance=%q})[1d:1m]))" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            cannot be scraped
          description: Run `nomad-gpu doctor` there.

      - alert: NomadGpuApiUnusable
        expr: nomad_gpu_api_usable == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            nomad-gpu on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            cannot move allocations or check budgets
          description: Run `nomad-gpu doctor` there.

      - alert: NomadGpuEvictions
        expr: increase(nomad_gpu_evictions_total{cause!~"drain|repartition"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            Allocations on
            {{ with printf "topk(1, max_over_time(timestamp(nomad_gpu_node_info{instance=%q})[1d:1m]))" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            were stopped: {{ $labels.cause }}
          description: Run `nomad-gpu history` there.

      - alert: NomadGpuOverBudget
        expr: nomad_gpu_allocation_memory_used_bytes > nomad_gpu_allocation_memory_budget_bytes
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.job_id }} uses more GPU memory than its shares"
          description: Its neighbours can run out. Cap its memory, or give it more shares.

      - alert: NomadGpuLongCordon
        expr: nomad_gpu_cordoned == 1
        for: 1d
        labels:
          severity: info
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            has been cordoned for a day
          description: Run `nomad-gpu devices` there for the reason.

      - alert: NomadGpuIdleAllocation
        expr: >-
          nomad_gpu_allocation_idle_seconds > 0
          and nomad_gpu_allocation_idle_seconds >= on (job, instance) group_left nomad_gpu_idle_after_seconds
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.job_id }} has done nothing with GPU {{ $labels.device }} on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            for {{ $value | humanizeDuration }}
          description: Ask its owner whether it still needs the device, or whether a smaller one would do.

      - alert: NomadGpuLayoutFailed
        expr: >-
          max by (job, instance) (
            nomad_gpu_layout_failed == 1 or time() - nomad_gpu_layout_failure_timestamp_seconds < 900
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            A change of MIG layout on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            has failed, or is unfinished
          description: Run `nomad-gpu history` there for the cause.

      - alert: NomadGpuLongWait
        expr: max by (namespace, job_id, task_group) (nomad_gpu_waiting_seconds) > 1800
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.job_id }} has waited
            {{ $value | humanizeDuration }} for GPUs
          description: Run `nomad-gpu queue` to see what it needs.

      - alert: NomadGpuThrottled
        expr: rate(nomad_gpu_throttled_seconds_total{cause!="power"}[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            is slowed by {{ $labels.cause }} for {{ $value | humanizePercentage }} of the time
          description: Check its cooling or, for the power brake, its power supply.

      # A busy GPU often touches its power limit, so this needs more, and for longer.
      - alert: NomadGpuPowerCapped
        expr: rate(nomad_gpu_throttled_seconds_total{cause="power"}[5m]) > 0.5
        for: 30m
        labels:
          severity: info
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on
            {{ with printf "nomad_gpu_node_info{instance=%q}" $labels.instance | query -}}
            {{ . | first | label "nomad_node" }}{{ else }}{{ $labels.instance }}{{ end }}
            is held back by its power limit for {{ $value | humanizePercentage }} of the time
          description: Run `nvidia-smi -q -d POWER` there to see whether the limit can be raised.

groups:
  - name: nomad-gpu
    rules:
      - alert: NomadGpuFault
        expr: nomad_gpu_fault == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is faulty: {{ $labels.signal }}"
          description: Run `nomad-gpu health` there for the remedy.

      - alert: NomadGpuDriverDown
        expr: nomad_gpu_driver_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The driver on {{ $labels.instance }} does not answer for every GPU"
          description: Run `nomad-gpu doctor` there.

      - alert: NomadGpuPluginDown
        expr: up == 0 and on (job, instance) last_over_time(nomad_gpu_build_info[1d])
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "nomad-gpu on {{ $labels.instance }} cannot be scraped"
          description: Run `nomad-gpu doctor` there.

      - alert: NomadGpuApiUnusable
        expr: nomad_gpu_api_usable == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "nomad-gpu on {{ $labels.instance }} cannot move allocations or check budgets"
          description: Run `nomad-gpu doctor` there.

      - alert: NomadGpuEvictions
        expr: increase(nomad_gpu_evictions_total{cause!~"drain|repartition"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Allocations on {{ $labels.instance }} were stopped: {{ $labels.cause }}"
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
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has been cordoned for a day"
          description: Run `nomad-gpu devices` there for the reason.
